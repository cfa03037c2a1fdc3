"""The Open Inference Protocol (v2). What it shares with the REST routes is in `app.service.oip`."""

from dataclasses import replace

from app.api.grpc.calls import Method, Rpc, Service
from app.api.grpc.duplex import Duplex
from app.api.grpc.errors import details_of
from app.api.grpc.schema import Fields, Message
from app.api.grpc.tensors import read_parameters, read_reply, read_request, response_fields
from app.registry.model import Model
from app.service import oip as oip_service
from app.service.access import Access
from app.service.predictions import checked
from app.tracing.records import current_record
from workers.errors import BadRequest, ModelNotFound, ServingError
from workers.formats import oip
from workers.handling import envelopes
from workers.messages import Field, Reply, Request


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


async def infer(call: Rpc, request: Message) -> Fields:
    model = await call.find_model(request)
    work = _work(call, request, call.id)
    _, reply = await call.server.predictions.submit(model.pool, work, request.model_version)
    if reply.more:  # Pieces of tensors cannot be joined.
        raise BadRequest(f"Model {model.spec.label} streams its reply; call it with ModelStreamInfer")
    call.tell_of_cuts(reply)
    return _response(model, request, reply, call.id)


async def stream_infer(call: Rpc) -> None:
    await Duplex(call, lane_of=_sequence_of, answer=_answer, refusal=_refusal).run()


async def _answer(call: Rpc, request: Message, request_id: str) -> None:
    model = await call.find_model(request)
    work = _work(call, request, request_id)
    async with call.server.predictions.stream(model.pool, work, request.model_version) as pieces:
        async for piece in pieces:
            response = _response(model, request, piece, request_id, triton_final_response=not piece.more)
            await call.send({"infer_response": response})


def _work(call: Rpc, request: Message, request_id: str) -> Request:
    message = read_request(request)
    body, header_length = oip.encode(message, "inputs")
    headers = [*call.headers, (oip.HEADER_LENGTH.encode(), str(header_length).encode())]
    sequence = oip_service.sequence_of(message.parameters)
    return Request(request_id, [Field("body", body)], headers, envelopes.V2, sequence=sequence)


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
    sequence_id = read_parameters(request.parameters).get("sequence_id")
    return str(sequence_id) if sequence_id else None


def _refusal(request: Message | None, error: ServingError) -> Fields:
    return {"error_message": details_of(error), "infer_response": {"id": request.id if request else ""}}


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
