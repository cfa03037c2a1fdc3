"""The Open Inference Protocol (v2). What it shares with the REST routes is in `app.service.oip`."""

from dataclasses import replace

from app.api.grpc import jobs
from app.api.grpc.calls import Call, Method, Service
from app.api.grpc.duplex import Duplex
from app.api.grpc.errors import details_of
from app.api.grpc.schema import Fields, Message
from app.api.grpc.tensors import read_parameters, read_reply, read_request, response_fields
from app.registry.model import Model
from app.service import oip as oip_service
from app.service.access import Access
from workers.errors import BadRequest, ModelNotFound, ServingError
from workers.formats import oip as tensors
from workers.handling import envelopes
from workers.messages import Field, Reply, Request


async def server_live(call: Call, request: Message) -> Fields:
    return {"live": not call.server.health.why_not_live()}


async def server_ready(call: Call, request: Message) -> Fields:
    return {"ready": not call.server.health.why_not_ready()}


async def server_metadata(call: Call, request: Message) -> Fields:
    return oip_service.server_metadata()


async def model_ready(call: Call, request: Message) -> Fields:
    try:
        return {"ready": await oip_service.model_ready(call.server, request.name, request.version or None)}
    except ModelNotFound:
        return {"ready": False}  # Clients poll this until a model is there, and raise on any error.


async def model_metadata(call: Call, request: Message) -> Fields:
    return await oip_service.model_metadata(call.server, request.name, request.version or None)


async def infer(call: Call, request: Message) -> Fields:
    response: Fields = {}

    async def keep(reply: Reply) -> None:
        if reply.more:  # Pieces of tensors cannot be joined.
            raise BadRequest(f"Model {model.spec.label} streams its reply; call it with ModelStreamInfer")
        response.update(_response(model, request, reply, call.id))

    model = await jobs.find_model(call, request.model_name, request.model_version)
    await jobs.run_streaming(call, model, _work(call, model, request, call.id), request.model_version, keep)
    return response


async def stream_infer(call: Call) -> None:
    await Duplex(call, lane_of=_sequence_of, answer=_answer, refusal=_refusal).run()


async def _answer(call: Call, request: Message, request_id: str) -> None:
    async def send(piece: Reply) -> None:
        response = _response(model, request, piece, request_id, triton_final_response=not piece.more)
        await call.send({"infer_response": response})

    model = await jobs.find_model(call, request.model_name, request.model_version)
    await jobs.run_streaming(
        call, model, _work(call, model, request, request_id), request.model_version, send
    )


def _work(call: Call, model: Model, request: Message, request_id: str) -> Request:
    message = read_request(request)
    body, header_length = tensors.encode(message, "inputs")
    added = [(tensors.HEADER_LENGTH.encode(), str(header_length).encode())]
    added += oip_service.sequence_headers(model.spec, message.parameters)
    return Request(request_id, [Field("body", body)], jobs.headers_for(call, added), envelope=envelopes.V2)


def _response(model: Model, request: Message, reply: Reply, request_id: str, **parameters: bool) -> Fields:
    if reply.status >= 400:  # These clients know of a failure only by the call's status.
        raise ServingError(reply.body.decode(errors="replace"), status=reply.status)
    spec = model.spec
    message = replace(
        read_reply(reply), id=request.id or request_id, model_name=spec.name, model_version=spec.version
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
