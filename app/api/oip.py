"""The Open Inference Protocol (v2) over REST. Tensors are read and written in the worker."""

from starlette.requests import Request
from starlette.responses import Response

from app.api.inference import answer, find_work
from app.http.bodies import CODINGS, compress, read_body, read_fields
from app.http.forms import media_type_of
from app.http.parameters import model_in
from app.http.responses import WholeReply, json_response
from app.http.routing import server_of
from app.service import oip as oip_service
from app.service.concurrency import off_loop_if_large
from workers.formats import oip
from workers.handling import envelopes
from workers.messages import Field, Operation


async def server_metadata(request: Request) -> Response:
    """The server's name, version and extensions, as the Open Inference Protocol gives them."""
    return json_response(oip_service.server_metadata())


async def server_live(request: Request) -> Response:
    """The verdict of /livez, as the Open Inference Protocol gives it."""
    live = not server_of(request).health.why_not_live()
    return json_response({"live": live}, 200 if live else 503)


async def server_ready(request: Request) -> Response:
    """The verdict of /readyz, as the Open Inference Protocol gives it."""
    ready = not server_of(request).health.why_not_ready()
    return json_response({"ready": ready}, 200 if ready else 503)


async def model_ready(request: Request) -> Response:
    """Whether a model has a worker that is ready."""
    name, version = model_in(request)
    ready = await oip_service.model_ready(server_of(request).predictions, name, version)
    return json_response({"name": name, "ready": ready}, 200 if ready else 503)


async def model_metadata(request: Request) -> Response:
    """A model's versions, and the names, datatypes and shapes of its tensors where they are known."""
    return json_response(await oip_service.model_metadata(server_of(request).predictions, *model_in(request)))


async def infer(request: Request) -> Response:
    """Run a model on tensors, given as JSON or in binary after it."""
    return await _run(request, "predict")


async def explain(request: Request) -> Response:
    """Ask a model to explain its prediction for tensors."""
    return await _run(request, "explain")


async def _run(request: Request, operation: Operation) -> Response:
    pool, work = await find_work(request, await _read(request), operation, envelopes.V2)
    if pool.spec.sequence_batching:  # Only then is the body worth reading here: the queue needs the id.
        size = sum(len(field.data) for field in work.fields)
        work.sequence = oip_service.sequence_of(await off_loop_if_large(size, oip.parameters_of, work))
    response = await answer(request, pool, work)
    # Only for a client that asks for one coding by name. Most list several whether or not they care.
    coding = request.headers.get("accept-encoding", "").strip().lower()
    has_body = isinstance(response, WholeReply) and response.body
    if coding in CODINGS and has_body and "content-encoding" not in response.headers:
        response.body = await compress(bytes(response.body), coding)
        response.headers.update({"content-encoding": coding, "content-length": str(len(response.body))})
    return response


async def _read(request: Request) -> list[Field]:
    if oip.HEADER_LENGTH not in request.headers:
        return await read_fields(request, always_decompress=True)
    body = await read_body(request)  # Whatever its content type says, this is no form.
    return [Field("body", body, media_type_of(request.headers.get("content-type", "")))]
