"""From what a handler gives to bytes and a Content-Type, whole or in pieces, and back again."""

import base64
import contextlib
import dataclasses
import enum
import io
import mimetypes
import re
import sys
from functools import partial
from pathlib import Path, PurePath
from typing import Any

import orjson

from relight import Upload
from workers.formats import codec
from workers.handling.envelopes.arrays import is_array
from workers.handling.native import values
from workers.handling.native.annotations import Kind, kind_of_class
from workers.handling.native.returns import Narrowed

JSON = codec.JSON
JSON_LINES = "application/x-ndjson"
EVENTS = "text/event-stream"
TEXT = "text/plain; charset=utf-8"
BINARY = "application/octet-stream"
NPY = "application/x-npy"

_PNG_MODES = ("1", "L", "LA", "P", "I;16", "RGB", "RGBA")
_LINE_BREAK = re.compile(rb"\r\n|\r|\n")


def encode(value: Any, accept: str = "") -> tuple[bytes, str]:
    """The body and its Content-Type. Raises TypeError for what has no such form."""
    if isinstance(value, str):
        return value.encode(), TEXT
    if isinstance(value, dict | list) or hasattr(type(value), "__pydantic_serializer__"):
        return to_json(value), JSON
    if NPY in accept and kind_of_class(type(value)) is Kind.ARRAY:
        import numpy as np

        np.save(file := io.BytesIO(), _to_numpy(value), allow_pickle=False)
        return file.getvalue(), NPY
    return as_file(value) or (to_json(value), JSON)


def as_file(value: Any) -> tuple[bytes, str] | None:
    """The contents and type of a value that is a file of some kind."""
    if isinstance(value, bytes | bytearray | memoryview):
        return bytes(value), BINARY
    if isinstance(value, Upload):
        return value.data, value.content_type
    if isinstance(value, PurePath):
        content_type, compression = mimetypes.guess_type(value.name)
        try:
            return Path(value).read_bytes(), BINARY if compression else content_type or BINARY
        except OSError as error:  # Its message would give the client the whole path.
            raise ValueError(f"the file {value.name!r} cannot be read: {error.strerror}") from None
    if isinstance(value, getattr(sys.modules.get("PIL.Image"), "Image", ())):
        image: Any = value
        if image.mode not in _PNG_MODES:
            image = image.convert("RGBA" if image.has_transparency_data else "RGB")
        image.save(file := io.BytesIO(), "PNG", compress_level=1)  # Several times as fast as the default.
        return file.getvalue(), "image/png"
    return None


def to_json(value: Any) -> bytes:
    """As `codec.compact`, for a value that may also hold models, dataclasses and files."""
    return codec.compact(value, _for_orjson)


def to_fields(result: Any) -> dict[str, Any]:
    """A result's fields under the names that its JSON has, or else the whole of it as `output_0`."""
    serializer = getattr(type(result), "__pydantic_serializer__", None)
    if isinstance(result, Narrowed):
        result, serializer = result.value, result.serializer
    if serializer:
        result = _dumped(result, serializer)
    elif dataclasses.is_dataclass(result):
        result = _for_orjson(result)
    if not isinstance(result, dict) or not result:
        return {"output_0": result}
    return {str(name.value if isinstance(name, enum.Enum) else name): value for name, value in result.items()}


def to_elements(value: Any) -> Any:
    """For a tensor. A file is its contents, an object is JSON, and anything else is as JSON has it."""
    if isinstance(value, list | tuple | set | frozenset):
        return [to_elements(each) for each in value]
    if isinstance(value, enum.Enum):
        return to_elements(value.value)
    if isinstance(value, int | float | str) or is_array(value):
        return value
    if file := as_file(value):
        return file[0]
    data = to_json(value)
    return codec.loads(data) if data.startswith(b'"') else orjson.Fragment(data)


def _dumped(model: Any, serializer: Any) -> Any:
    """Its files and arrays stay objects. A date or a decimal is spelt as in the model's own JSON."""
    declared, dump = type(model).__pydantic_fields__, partial(serializer.to_python, model, by_alias=True)
    if spelt := {name for name in declared if _is_spelt(getattr(model, name, None))}:
        # A nested model may hold bytes that JSON cannot, and a model's own serializer may give no dict.
        with contextlib.suppress(ValueError, TypeError):
            fields = dump(exclude=spelt) | dump(include=spelt, mode="json", fallback=_simpler)
            in_order = (field.serialization_alias or name for name, field in declared.items())
            return {name: None for name in in_order if name in fields} | fields
    return dump()


def _is_spelt(value: Any) -> bool:
    if isinstance(value, list | tuple | set | frozenset):
        return _is_spelt(next(iter(value), None))
    is_plain = value is None or isinstance(value, int | float | str)
    return not is_plain and kind_of_class(type(value)) in (Kind.SCALAR, Kind.RECORD)


def _serialized(value: Any, serializer: Any) -> bytes:
    data: bytes = serializer.to_json(value, by_alias=True, fallback=_simpler)
    # A model's `ser_json_inf_nan` may ask for these as bare words.
    may_be_loose = data.find(b"NaN") >= 0 or data.find(b"Infinity") >= 0
    return codec.compact(codec.loads(data)) if may_be_loose and not codec.is_json(data) else data


def _for_orjson(value: Any) -> Any:
    if serializer := getattr(type(value), "__pydantic_serializer__", None):
        return orjson.Fragment(_serialized(value, serializer))
    if isinstance(value, Narrowed):
        return orjson.Fragment(_serialized(value.value, value.serializer))
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    try:
        return _simpler(value)
    except TypeError:
        import pydantic_core  # It knows decimals, durations and the like. An untyped handler seldom needs it.

        return pydantic_core.to_jsonable_python(value, fallback=_simpler)


def _simpler(value: Any) -> Any:
    if file := as_file(value):
        text = base64.b64encode(file[0]).decode()
        return text if isinstance(value, bytes | bytearray) else f"data:{file[1]};base64,{text}"
    return codec.plain(value)


def _to_numpy(array: Any) -> Any:
    if not hasattr(array, "detach"):
        return array
    array = codec.dense(array)
    return (array.float() if str(array.dtype) == "torch.bfloat16" else array).numpy(force=True)


def frame(value: Any, accept: str, earlier: str) -> tuple[bytes, str]:
    """One piece of a stream: an event if the client asks for those, else text, bytes or a line of JSON.

    `earlier` is the Content-Type of the stream so far.
    """
    if EVENTS in accept:
        data = value.encode() if isinstance(value, str) else to_json(value)
        return b"".join(b"data: %b\n" % line for line in _LINE_BREAK.split(data)) + b"\n", EVENTS
    if isinstance(value, str | bytes | bytearray | Upload) and earlier != JSON_LINES:
        return encode(value)
    return to_json(value) + b"\n", JSON_LINES


def decode(body: bytes, content_type: str) -> Any:
    """What a model's reply stands for. A TorchServe handler's text has no Content-Type."""
    media_type = content_type.partition(";")[0].strip().lower()
    if media_type == JSON_LINES:
        return [codec.loads(line) for line in body.splitlines() if line.strip()]
    if values.is_json(media_type):
        return codec.loads(body)
    if media_type == NPY:
        return values.read_npy(body)
    try:
        if media_type.startswith("image/"):
            from PIL import Image

            return Image.open(io.BytesIO(body))
        return body.decode() if not media_type or media_type.startswith("text/") else body
    except (OSError, UnicodeDecodeError):
        return body


def decode_piece(body: bytes, content_type: str) -> list[Any]:
    """The values in one piece of a stream. The last piece often has none."""
    if not body:
        return []
    return decode(body, content_type) if content_type.startswith(JSON_LINES) else [decode(body, content_type)]
