"""The `json` and `kserve` envelopes: `{"instances": [...]}` in, `{"predictions": [...]}` out."""

import base64
from typing import Any

from ts.context import RequestProcessor
from workers.errors import BadRequest
from workers.formats import codec
from workers.handling.envelopes.opened import OpenedRequest
from workers.handling.native.refusals import first_refusal


class Instances(OpenedRequest):
    def __init__(self, payload: Any, *, decode_b64: bool, answer_key: str = "predictions") -> None:
        document = codec.json_object(payload)
        instances, parameters = document.get("instances"), document.get("parameters")
        if not isinstance(instances, list) or not instances:
            raise BadRequest('The body needs "instances", a list of one or more inputs')
        super().__init__([_decoded(instance) for instance in instances] if decode_b64 else instances)
        self.parameters = {} if parameters is None else parameters
        self._answer_key = answer_key

    def takes_any_count(self) -> bool:
        return True  # TorchServe never counts, and its explanations are of the first instance only.

    def wrap(self, results: Any, response: RequestProcessor) -> Any:
        if refusal := first_refusal(results):
            return refusal
        response.add_response_property("content-type", "application/json")
        return {self._answer_key: [_encoded(result) for result in results]}


def _decoded(instance: Any) -> Any:
    """`{"b64": text}` is bytes, as an instance or as one of its values."""
    if _is_b64(instance):
        return _bytes(instance["b64"])
    if isinstance(instance, dict):
        return {key: _bytes(value["b64"]) if _is_b64(value) else value for key, value in instance.items()}
    return instance


def _is_b64(value: Any) -> bool:
    return isinstance(value, dict) and "b64" in value


def _bytes(text: Any) -> bytes:
    if not isinstance(text, str):
        raise BadRequest('The value of "b64" must be a string')
    # Wrapped lines and the URL-safe alphabet are fine. Any other character would be dropped silently.
    text = "".join(text.split())
    try:
        return base64.b64decode(text + "=" * (-len(text) % 4), altchars=b"-_", validate=True)
    except ValueError as error:
        raise BadRequest(f'The value of "b64" is not base64: {error}') from None


def _encoded(result: Any) -> Any:
    if isinstance(result, bytes | bytearray):
        return {"b64": base64.b64encode(result).decode()}
    return result
