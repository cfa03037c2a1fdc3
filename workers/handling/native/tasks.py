"""Fit a task's request, as the OpenAI, Cohere and other routes send it, to a handler's own names."""

from typing import Any

from relight import HTTPError
from workers.formats import codec
from workers.handling.envelopes.instances import is_b64
from workers.handling.native.annotations import Kind

INPUT_NAMES = ("inputs", "prompt", "messages")  # What those routes call the main input.


def renamed(given: dict[str, Any], named: dict[str, Kind], leading: str) -> dict[str, Any]:
    """`named` has the handler's names with their kinds, and `leading` is the first of them."""
    inputs = given.get("inputs")
    if isinstance(inputs, dict) and not is_b64(inputs):
        takes_objects = named.get("inputs", named.get(leading)) in (Kind.OTHER, Kind.RECORD)
        if not takes_objects or inputs.keys() <= named.keys():
            given = codec.flatten(given, "inputs")
    key = next((each for each in (*INPUT_NAMES, leading) if each in given), None)
    if key is None or not leading or (key not in named and leading in given):
        return given
    name, value = key if key in named else leading, given[key]
    is_chat = isinstance(value, list) and value and isinstance(value[0], dict)
    if is_chat and "messages" in named and "messages" not in given and named[name] is Kind.TEXT:
        name = "messages"  # As in transformers' pipeline, `inputs` may be a conversation.
    if isinstance(value, str) and named[name] is Kind.LIST:
        value = [{"role": "user", "content": value} if name == "messages" else value]
    elif key == "messages" and named[name] is Kind.TEXT:
        value = _prompt_in(value)
    return {other: given[other] for other in given if other != key} | {name: value}


def _prompt_in(messages: Any) -> Any:
    match messages:
        case [{"role": "user", "content": content}]:
            return content
    raise HTTPError(400, "This model takes a prompt, so messages must hold one message, from the user")
