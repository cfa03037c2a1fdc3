"""The Open Inference Protocol (v2). What it shares with the REST routes is in `app.service.oip`.

Workers read and write the protocol's binary form over HTTP, so messages are turned into that and back.
"""

import contextlib
import struct
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from app.api.grpc import schema
from app.api.grpc.calls import Method, Rpc, Service, answer_each
from app.api.grpc.errors import details_of
from app.api.grpc.schema import Fields, Message
from app.registry.model import Model
from app.service import oip as oip_service
from app.service.access import Access
from app.service.concurrency import off_loop_if_large
from app.service.predictions import checked
from app.tracing.records import current_record
from workers.errors import BadRequest, ModelNotFound, ServingError
from workers.formats import codec, oip
from workers.formats.oip import CODES, MAX_RANK, MAX_TENSORS, Tensor
from workers.handling import envelopes
from workers.messages import Field, Reply, Request

_InferParameter = schema.message_class("inference.InferParameter")

# Each datatype's field in `contents`.
_CONTENTS = {
    "BOOL": "bool_contents",
    **dict.fromkeys(["INT8", "INT16", "INT32"], "int_contents"),
    "INT64": "int64_contents",
    **dict.fromkeys(["UINT8", "UINT16", "UINT32"], "uint_contents"),
    "UINT64": "uint64_contents",
    "FP32": "fp32_contents",
    "FP64": "fp64_contents",
    "BYTES": "bytes_contents",
}


async def server_live(call: Rpc, request: Message) -> Fields:
    return {"live": not call.server.health.why_not_live()}


async def server_ready(call: Rpc, request: Message) -> Fields:
    return {"ready": not call.server.health.why_not_ready()}


async def server_metadata(call: Rpc, request: Message) -> Fields:
    return oip_service.server_metadata()


async def model_ready(call: Rpc, request: Message) -> Fields:
    version = request.version or None
    try:
        return {"ready": await oip_service.model_ready(call.server.predictions, request.name, version)}
    except ModelNotFound:
        return {"ready": False}  # Clients poll this until a model is there, and raise on any error.


async def model_metadata(call: Rpc, request: Message) -> Fields:
    return await oip_service.model_metadata(call.server.predictions, request.name, request.version or None)


async def infer(call: Rpc, request: Message) -> bytes:
    model = await call.find_model(request)
    work = await _work(call, request, call.id)
    _, reply = await call.server.predictions.submit(model.pool, work, request.model_version)
    if reply.more:  # Pieces of tensors cannot be joined.
        raise BadRequest(f"Model {model.spec.label} streams its reply; call it with ModelStreamInfer")
    call.tell_of_cuts(reply)
    return await off_loop_if_large(
        len(reply.body), lambda: call.encode(_response(model, request, reply, call.id))
    )


async def stream_infer(call: Rpc) -> None:
    await answer_each(call, _sequence_of, _answer, _refusal)


async def _answer(call: Rpc, request: Message, request_id: str) -> None:
    def encode(piece: Reply) -> bytes:
        response = _response(model, request, piece, request_id, triton_final_response=not piece.more)
        return call.encode({"infer_response": response})

    model = await call.find_model(request)
    work = await _work(call, request, request_id)
    async with call.server.predictions.stream(model.pool, work, request.model_version) as pieces:
        async for piece in pieces:
            await call.send(await off_loop_if_large(len(piece.body), encode, piece))


async def _work(call: Rpc, request: Message, request_id: str) -> Request:
    def convert() -> Request:
        message = read_request(request)
        body, header_length = oip.encode(message, "inputs")
        headers = [*call.headers, (oip.HEADER_LENGTH.encode(), str(header_length).encode())]
        sequence = oip_service.sequence_of(message.parameters)
        return Request(request_id, [Field("body", body)], headers, envelopes.V2, sequence=sequence)

    return await off_loop_if_large(call.largest_request, convert)


def _response(model: Model, request: Message, reply: Reply, request_id: str, **parameters: bool) -> Fields:
    record = current_record.get()
    spec = (record and record.spec) or model.spec  # A sequence may have kept it with another version.
    message = replace(
        read_reply(checked(reply)),
        id=request.id or request_id,
        model_name=spec.name,
        model_version=spec.version,
    )
    message.parameters.update(parameters)
    # A client that filled `contents`, as TorchServe's must, reads only that.
    return response_fields(message, typed=not request.raw_input_contents)


def _sequence_of(request: Message) -> str | None:
    given = {name: request.parameters[name] for name in ("sequence_id",) if name in request.parameters}
    sequence_id = read_parameters(given).get("sequence_id")
    return str(sequence_id) if sequence_id else None


def _refusal(request: Message | None, error: ServingError) -> Fields:
    return {"error_message": details_of(error), "infer_response": {"id": request.id if request else ""}}


def read_request(request: Message) -> oip.Message:
    """Every input is raw, and every output is asked for raw. The worker checks shapes and sizes."""
    inputs, raw = request.inputs, request.raw_input_contents
    if not 0 < len(inputs) <= MAX_TENSORS or len(request.outputs) > MAX_TENSORS:
        raise BadRequest(f"A request needs from 1 to {MAX_TENSORS} inputs, and may name as many outputs")
    if any("shared_memory_region" in given.parameters for given in inputs):
        raise BadRequest("Shared memory is not supported; send the tensors in the request")
    if any(len(given.shape) > MAX_RANK for given in inputs):
        raise BadRequest(f"An input's shape must be a list of at most {MAX_RANK} sizes")
    if raw and (len(raw) != len(inputs) or any(given.contents.ListFields() for given in inputs)):
        raise BadRequest("raw_input_contents must have one entry for each input, and no input any contents")
    found = [
        Tensor(given.name, given.datatype, list(given.shape), data, read_parameters(given.parameters))
        for given, data in zip(inputs, raw or map(_packed, inputs), strict=True)
    ]
    outputs = {
        each.name: read_parameters(each.parameters) | {"binary_data": True} for each in request.outputs
    }
    parameters = read_parameters(request.parameters) | {"binary_data_output": True}
    return oip.Message(found, request.id, parameters, outputs)


def read_parameters(parameters: Mapping[str, Message]) -> dict[str, Any]:
    return {name: value for name in parameters for _, value in parameters[name].ListFields()}


def read_reply(reply: Reply) -> oip.Message:
    """With raw tensors. What is not the protocol's, such as a piece of a stream, is one BYTES element."""
    if header_length := dict(reply.headers).get(oip.HEADER_LENGTH.encode()):
        return _parsed(reply.body, header_length)
    if b'"outputs"' in reply.body:  # A handler may write the protocol's JSON itself.
        with contextlib.suppress(BadRequest, ValueError, TypeError):
            return _parsed(reply.body, None)
    whole = Tensor("output_0", "BYTES", [1], [reply.body])
    return oip.Message([replace(whole, data=whole.raw())])


def response_fields(message: oip.Message, *, typed: bool) -> Fields:
    """`typed` asks for `contents`. It is all or none, so one FP16 or BF16 output makes every one raw."""
    typed = typed and all(tensor.datatype in _CONTENTS for tensor in message.tensors)
    outputs = [
        {
            "name": tensor.name,
            "datatype": tensor.datatype,
            "shape": tensor.shape,
            "parameters": _parameter_fields(tensor.parameters),
            "contents": {_CONTENTS[tensor.datatype]: _unpacked(tensor)} if typed else None,
        }
        for tensor in message.tensors
    ]
    return {
        "model_name": message.model_name,
        "model_version": message.model_version,
        "id": message.id,
        "parameters": _parameter_fields(message.parameters),
        "outputs": outputs,
        "raw_output_contents": [] if typed else [tensor.data for tensor in message.tensors],
    }


def _parsed(body: bytes, header_length: bytes | None) -> oip.Message:
    message = oip.parse(*oip.split(body, header_length, codec.loads_in_turns), "outputs")
    return replace(message, tensors=[replace(tensor, data=tensor.raw()) for tensor in message.tensors])


def _packed(given: Message) -> bytes:
    name, datatype = f"The input {given.name!r:.80}", given.datatype
    if datatype not in _CONTENTS:
        raise BadRequest(
            f"{name} has the datatype {datatype!r:.40}, and contents holds only {', '.join(_CONTENTS)}; "
            "send FP16 and BF16 in raw_input_contents"
        )
    field = _CONTENTS[datatype]
    if any(filled.name != field for filled, _ in given.contents.ListFields()):
        raise BadRequest(f"{name} is {datatype}, so its values belong in {field}")
    try:
        return oip.pack(datatype, getattr(given.contents, field))
    except ValueError as error:
        raise BadRequest(f"{name} holds a value that is not {datatype}: {error}") from None


def _unpacked(tensor: Tensor) -> Iterator[Any]:
    """Unlike a list, a generator lets other threads have the GIL while protobuf reads it."""
    if tensor.datatype == "BYTES":
        yield from tensor.strings()
    else:
        for (value,) in struct.iter_unpack(f"<{CODES[tensor.datatype]}", tensor.raw()):
            yield value


def _parameter_fields(parameters: Mapping[str, Any]) -> Fields:
    # Before version 6, protobuf takes no dict as a map's value.
    return {name: _InferParameter(**_parameter(value)) for name, value in parameters.items()}


def _parameter(value: Any) -> Fields:
    if isinstance(value, bool):
        return {"bool_param": value}
    if isinstance(value, int) and -(2**63) <= value < 2**64:
        return {"int64_param" if value < 2**63 else "uint64_param": value}
    if isinstance(value, float):
        return {"double_param": value}
    return {"string_param": value if isinstance(value, str) else codec.dumps(value).decode()}


service = Service(
    "inference.GRPCInferenceService",
    {
        "ServerLive": Method(server_live, Access.PING),
        "ServerReady": Method(server_ready, Access.PING),
        "ServerMetadata": Method(server_metadata, Access.PREDICT),
        "ModelReady": Method(model_ready, Access.PREDICT),
        "ModelMetadata": Method(model_metadata, Access.PREDICT),
        "ModelInfer": Method(infer, Access.PREDICT),
        "ModelStreamInfer": Method(stream_infer, Access.PREDICT),
    },
    aliases=("org.pytorch.serve.grpc.openinference.GRPCInferenceService",),
)
