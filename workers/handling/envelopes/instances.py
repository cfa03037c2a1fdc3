"""KServe v1 (the `json` and `kserve` envelopes): a list of instances in, and one of predictions out."""

import base64
from collections.abc import Callable
from typing import Any

from workers.errors import BadRequest
from workers.formats import codec, oip
from workers.handling.diagnosis import first_refusal
from workers.handling.envelopes.opened import Opened
from workers.messages import Request


class Instances(Opened):
    """Its items are the instances. Raises BadRequest."""

    def __init__(
        self,
        request: Request,
        *,
        decode_b64: bool,
        answer_key: str = "predictions",
        loads: Callable[[bytes], Any] = codec.loads,
    ) -> None:
        self.others = codec.json_object(oip.body_of(request), loads=loads)  # All but "instances".
        instances, parameters = self.others.pop("instances", None), self.others.get("parameters")
        if not isinstance(instances, list) or not instances:
            raise BadRequest('The body needs "instances", a list of one or more inputs')
        super().__init__(request.id, list(map(_decoded, instances)) if decode_b64 else instances)
        self.parameters = {} if parameters is None else parameters
        self._answer_key = answer_key

    def wrap(self, results: Any) -> Any:
        if refusal := first_refusal(results):
            return refusal
        self.reply_headers["content-type"] = codec.JSON
        return {self._answer_key: list(map(_encoded, results))}


def has_key(request: Request, key: str) -> bool:
    """Whether the body is a JSON object with this key."""
    try:
        return key in codec.json_object(oip.body_of(request))
    except BadRequest:
        return False


def is_b64(value: Any) -> bool:
    return isinstance(value, dict) and "b64" in value


def _decoded(instance: Any) -> Any:
    """`{"b64": text}` is bytes, as an instance or as one of its values."""
    if is_b64(instance):
        return _bytes(instance["b64"])
    if isinstance(instance, dict):
        return {key: _bytes(value["b64"]) if is_b64(value) else value for key, value in instance.items()}
    return instance


def _bytes(text: Any) -> bytes:
    if not isinstance(text, str):
        raise BadRequest('The value of "b64" must be a string')
    try:
        return codec.from_base64(text)
    except ValueError as error:
        raise BadRequest(f'The value of "b64" is not base64: {error}') from None


def _encoded(result: Any) -> Any:
    if isinstance(result, bytes | bytearray):
        return {"b64": base64.b64encode(result).decode()}
    return result
