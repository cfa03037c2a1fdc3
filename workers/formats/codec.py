"""TorchServe's decoding of inputs and encoding of results."""

import io
import json
import re
import sys
from typing import Any

import orjson

from workers.messages import Field

_DIGITS_TO_ZERO = bytes.maketrans(b"123456789", b"000000000")
_PLAIN_TYPES_ONLY = (
    orjson.OPT_INDENT_2
    | orjson.OPT_PASSTHROUGH_DATACLASS
    | orjson.OPT_PASSTHROUGH_DATETIME
    | orjson.OPT_PASSTHROUGH_SUBCLASS  # It would miss an OrderedDict's `move_to_end`.
)
_EXPONENT = re.compile(rb"e[-+]?\d+,?$", re.MULTILINE)


def decode(field: Field) -> Any:
    """JSON and text by their content type. Whatever else, or does not decode, is a `bytearray`."""
    try:
        if field.content_type == "application/json":
            return loads(field.data)
        if field.content_type.startswith("text/"):
            return field.data.decode()
    except (ValueError, RecursionError):
        pass
    return bytearray(field.data)


def encode(value: Any) -> tuple[bytes, str]:
    """The body for a handler's result, and its content type where that is certain."""
    if isinstance(value, str):
        return value.encode(), ""
    if isinstance(value, bytes | bytearray):
        return bytes(value), ""
    torch: Any = sys.modules.get("torch")  # Without it there are no tensors.
    if not isinstance(value, dict | list) and isinstance(value, getattr(torch, "Tensor", ())):
        torch.save(value, buffer := io.BytesIO())
        return buffer.getvalue(), "application/octet-stream"
    return dumps(value), "application/json"


def loads(data: bytes) -> Any:
    """What `json.loads` gives, by way of orjson where that is the same."""
    if b"0" * 19 not in data.translate(_DIGITS_TO_ZERO):  # orjson rounds integers beyond 64 bits.
        try:
            return orjson.loads(data)
        except orjson.JSONDecodeError:
            pass  # `json` also takes NaN, a BOM and UTF-16.
    return json.loads(data)


def dumps(value: Any) -> bytes:
    """The very bytes of `json.dumps(value, indent=2)`, which is slow, by way of orjson where it agrees."""
    try:
        text = orjson.dumps(value, default=_plain, option=_PLAIN_TYPES_ONLY)
        if not _may_differ(text):
            return text
    except orjson.JSONEncodeError:
        pass
    return json.dumps(value, indent=2, default=_plain).encode()


def _may_differ(text: bytes) -> bool:
    """orjson writes NaN as null, 1e-05 as 0.00001 and 1e-07 as 1e-7, and escapes less."""
    if not text.isascii() or b"\x7f" in text:
        return True
    return b"null" in text or b"0.0000" in text or _EXPONENT.search(text) is not None


def _plain(value: Any) -> Any:
    if hasattr(value, "tolist"):  # numpy arrays and scalars, and tensors inside a result.
        return value.tolist()
    raise TypeError(f"a value of type {type(value).__name__} cannot be sent as JSON")
