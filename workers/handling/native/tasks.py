"""Fit a task's request, as the OpenAI, Cohere and other routes send it, to a handler's own names."""

from typing import Any

from relight import HTTPError
from workers.handling.native import values
from workers.handling.native.annotations import Kind, kind_of
from workers.handling.native.inputs import Arguments, Inputs, check_count
from workers.messages import Request


def read(request: Request, inputs: Inputs) -> tuple[list[Arguments], bool]:
    """The calls to make, and whether their results go back as a list. Raises HTTPError."""
    body = next((field for field in request.fields if field.name == "body"), None)
    document = values.collection_in(body.data) if body and values.is_json(body.content_type) else None
    fields = [field for field in request.fields if field is not body]
    document = _renamed(document, inputs) if isinstance(document, dict) else None
    # Those routes send only what their client asked for, and it should hear if that is not done.
    if request.path:
        names = {field.name for field in fields if field.name != "data"} | set(document or ())
        if unknown := sorted(names - inputs.named.keys()):
            raise HTTPError(400, f"This model does not take the parameter {unknown[0]!r:.80}")
    if document is None:
        return [inputs.read(request.fields)], False
    texts = document.get(inputs.leading)
    if isinstance(texts, list) and texts and kind_of(inputs.named.get(inputs.leading)) is Kind.TEXT:
        check_count(len(texts))
        return [inputs.combine(fields, document | {inputs.leading: text}) for text in texts], True
    return [inputs.combine(fields, document)], False


def _renamed(document: dict[str, Any], inputs: Inputs) -> dict[str, Any]:
    named, leading = inputs.named, inputs.leading
    if "parameters" not in named and isinstance(document.get("parameters"), dict):
        document = _spread(document, "parameters")
    if isinstance(document.get("inputs"), dict) and document["inputs"].keys() <= named.keys():
        document = _spread(document, "inputs")
    given = next((key for key in ("inputs", "prompt", "messages") if key in document), None)
    if given is None or (given not in named and leading in document):
        return document
    name, value = given if given in named else leading, document.pop(given)
    kind = kind_of(named.get(name))
    if isinstance(value, str) and kind is Kind.LIST:
        value = [{"role": "user", "content": value} if name == "messages" else value]
    elif given == "messages" and kind is Kind.TEXT:
        value = _prompt_in(value)
    return document | {name: value}


def _spread(document: dict[str, Any], name: str) -> dict[str, Any]:
    inner: dict[str, Any] = document.pop(name)
    if twice := [key for key in inner if document.get(key, inner[key]) != inner[key]]:
        raise HTTPError(400, f"{twice[0]:.80}: given both in {name} and beside it")
    return inner | document


def _prompt_in(messages: Any) -> Any:
    match messages:
        case [{"role": "user", "content": content}]:
            return content
    raise HTTPError(400, "This model takes a prompt, so messages must hold one message, from the user")
