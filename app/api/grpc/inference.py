"""TorchServe's inference service."""

from app.api.grpc import schema
from app.api.grpc.calls import Method, Rpc, Service, answer_each
from app.api.grpc.errors import code_of, details_of
from app.api.grpc.schema import Fields, Message
from app.http.forms import MAX_FIELDS
from app.http.inputs import refuse_unread_files
from app.registry.model import Model
from app.service.access import Access
from app.service.predictions import checked
from workers.errors import BadRequest, ServingError
from workers.formats import codec
from workers.messages import Field, InSequence, Reply, Request

_PACKAGE = "org.pytorch.serve.grpc.inference"
_ErrorInfo = schema.message_class(f"{_PACKAGE}.ErrorInfo")


async def ping(call: Rpc, request: Message) -> Fields:
    reasons = call.server.health.failed_models()
    document = {"status": "Unhealthy", "reasons": reasons} if reasons else {"status": "Healthy"}
    return {"health": codec.dumps(document).decode() + "\n"}


async def predict(call: Rpc, request: Message) -> Fields:
    model = await call.find_model(request)
    work = await _work(call, model, request, call.id)
    reply = checked(await call.server.predictions.whole(model.pool, work, request.model_version))
    call.tell_of_cuts(reply)
    if reply.status != 200:
        call.trailers.append(("x-handler-status", str(reply.status)))
    return _response(model, request, reply)


async def stream_replies(call: Rpc, request: Message) -> None:
    model = await call.find_model(request)
    call.tell_of_cuts(await _stream(call, model, request, call.id))


async def stream_both_ways(call: Rpc) -> None:
    await answer_each(call, lambda request: request.sequence_id, _answer, _refusal)


async def _answer(call: Rpc, request: Message, request_id: str) -> None:
    model = await call.find_model(request)
    if model.spec.sequence_batching and not request.sequence_id:
        raise BadRequest(f"Model {model.spec.label} batches by sequence, so each request needs a sequence_id")
    await _stream(call, model, request, request_id)


async def _stream(call: Rpc, model: Model, request: Message, request_id: str) -> Reply:
    """Send each piece, and return the last."""
    work = await _work(call, model, request, request_id)
    async with call.server.predictions.stream(model.pool, work, request.model_version) as pieces:
        async for piece in pieces:
            await call.send(_response(model, request, checked(piece)))
    return piece


async def _work(call: Rpc, model: Model, request: Message, request_id: str) -> Request:
    if len(request.input) > MAX_FIELDS:
        raise BadRequest(f"A request may have at most {MAX_FIELDS} inputs")
    fields = [Field(name, request.input[name]) for name in sorted(request.input)]  # A map has no order.
    if len(fields) > 1:
        await refuse_unread_files(fields, model.pool)
    sequence = InSequence(request.sequence_id.encode()) if request.sequence_id else None
    return Request(request_id, fields, call.headers, sequence=sequence)


def _response(model: Model, request: Message, reply: Reply) -> Fields:
    # A handler tells the client of an id that the server invented through this header.
    invented = dict(reply.headers).get(model.spec.sequence_headers[0].lower().encode(), b"")
    return {"prediction": reply.body, "sequence_id": request.sequence_id or invented.decode() or None}


def _refusal(request: Message | None, error: ServingError) -> Fields:
    info = {
        "type_url": "type.googleapis.com/google.rpc.ErrorInfo",
        "value": _ErrorInfo(reason=error.wire_type).SerializeToString(),
    }
    return {
        "sequence_id": (request and request.sequence_id) or None,
        "status": {"code": code_of(error).value[0], "message": details_of(error), "details": [info]},
    }


service = Service(
    f"{_PACKAGE}.InferenceAPIsService",
    {
        "Ping": Method(ping, Access.PREDICT),  # As in TorchServe. The health service is the open one.
        "Predictions": Method(predict, Access.PREDICT),
        "StreamPredictions": Method(stream_replies, Access.PREDICT),
        "StreamPredictions2": Method(stream_both_ways, Access.PREDICT),
    },
)
