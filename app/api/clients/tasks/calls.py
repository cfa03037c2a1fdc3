"""Send a task's request to a model, and check the shape of what comes back."""

import functools
import json
from typing import Any, TypeVar

from pydantic import TypeAdapter, ValidationError
from starlette.requests import Request

from app.api.clients.tasks.models import is_built_in, task_of
from app.http.forms import media_type_of
from app.http.routing import server_of
from app.registry.model import Model
from workers import messages
from workers.errors import ServingError
from workers.formats import codec
from workers.messages import Field, Reply

JSON = "application/json"
_MAX_MESSAGE_CHARS = 1000
# These describe the client's own body and the reply that it wants, which are not the model's.
_NOT_PASSED_ON = {b"accept", b"content-type", b"content-length", b"content-encoding", b"transfer-encoding"}

T = TypeVar("T")


def json_fields(values: dict[str, Any]) -> list[Field]:
    return [Field("body", json.dumps(values).encode(), JSON)]


def file_fields(model: Model, file: bytes, parameters: dict[str, Any]) -> list[Field]:
    """A user's handler gets each parameter as a form's field, as if a client had sent it with `curl -F`."""
    if is_built_in(model):
        return [Field("data", file), Field("parameters", json.dumps(parameters).encode(), JSON)]
    texts = {
        name: value if isinstance(value, str) else json.dumps(value) for name, value in parameters.items()
    }
    return [
        Field("data", file),
        *(Field(name, text.encode(errors="replace")) for name, text in texts.items()),
    ]


def work_for(request: Request, model: Model, fields: list[Field], accept: str = JSON) -> messages.Request:
    headers = [header for header in request.scope["headers"] if header[0] not in _NOT_PASSED_ON]
    headers.append((b"accept", accept.encode()))
    if fields[0].content_type:
        headers.append((b"content-type", fields[0].content_type.encode()))
    envelope = "body" if model.spec.envelope else None  # Its handler expects bare values, and not rows.
    path = request.scope["path"].lstrip("/")
    return messages.Request(request.scope["relight.id"], fields, headers, envelope, path=path)


async def ask(request: Request, model: Model, fields: list[Field], accept: str = JSON) -> Reply:
    work = work_for(request, model, fields, accept)
    return checked(await server_of(request).predictions.whole(model.pool, work))


def checked(reply: Reply) -> Reply:
    """Raises if the handler set an error's status."""
    if reply.status >= 400:
        message = reply.body[:_MAX_MESSAGE_CHARS].decode(errors="replace")
        raise ServingError(message or f"The handler answered with status {reply.status}", status=reply.status)
    return reply


def media_type(reply: Reply) -> str:
    return media_type_of(reply.content_type).lower()


def value_of(model: Model, reply: Reply) -> Any:
    """The reply's JSON, or else its text."""
    try:
        return codec.loads(reply.body) if media_type(reply) == JSON else reply.body.decode()
    except (ValueError, RecursionError):
        raise wrong_answer(model, "JSON or text") from None


def shaped(model: Model, value: Any, shape: type[T], description: str) -> T:
    try:
        found: T = _adapter(shape).validate_python(value)  # type: ignore[arg-type]
    except ValidationError:
        raise wrong_answer(model, description) from None
    return found


def wrong_answer(model: Model, description: str) -> ServingError:
    return ServingError(
        f"Model {model.name} declares the task {task_of(model)}, so it must answer with {description}"
    )


def number_in(reply: Reply, header: str) -> float:
    """What the handler reported in a header, or 0."""
    try:
        return min(max(0.0, float(dict(reply.headers).get(header.encode(), 0))), 2.0**53)
    except ValueError:
        return 0.0


_adapter = functools.cache(TypeAdapter)
