"""JSON in and out. `decode`, `encode` and `dumps` give exactly what TorchServe does."""

import datetime
import enum
import io
import json
import re
import sys
import uuid
from collections.abc import Callable, Iterator
from typing import Any

import orjson

from ts._decoding import from_base64 as from_base64
from workers.errors import BadRequest
from workers.messages import Field

JSON = "application/json"
# What `codec.loads` reads and a strict parser may not: it holds NaN, or is one of a stream's documents.
# The server's own readers take it for JSON, and no client is sent it as a label.
LOOSE_JSON = f"{JSON}; loose"

_DIGITS_TO_ZERO = bytes.maketrans(b"123456789", b"000000000")
_PLAIN_TYPES_ONLY = (
    orjson.OPT_INDENT_2
    | orjson.OPT_PASSTHROUGH_DATACLASS
    | orjson.OPT_PASSTHROUGH_DATETIME
    | orjson.OPT_PASSTHROUGH_SUBCLASS  # It would miss an OrderedDict's `move_to_end`.
)
_COMPACT = orjson.OPT_NON_STR_KEYS | orjson.OPT_PASSTHROUGH_DATACLASS
_MAX_BYTES_IN_ONE_TURN = 3 * 2**20
_ITEMS_IN_ONE_TURN = 16
_ORJSON_KEYS = (str, int, float, type(None), datetime.date, datetime.time, enum.Enum, uuid.UUID)
_EXPONENT = re.compile(rb"e[-+]?\d+,?$", re.MULTILINE)


class Numeral(float):
    """A JSON number that is no integer, with the digits that were sent."""

    __slots__ = ("text",)

    def __init__(self, text: str) -> None:
        self.text = text

    def __str__(self) -> str:
        return self.text


def decode(field: Field) -> Any:
    """JSON and text by their content type. Whatever else, or does not decode, is a `bytearray`."""
    try:
        if field.content_type == JSON:
            return loads(field.data)
        if field.content_type.startswith("text/"):
            return field.data.decode()
    except (ValueError, RecursionError):
        pass
    return bytearray(field.data)


def encode(value: Any, *, keep_nan: bool = False) -> tuple[bytes, str]:
    """The body for a handler's result, and its content type where that is certain.

    NaN and the infinities become null, or with `keep_nan` stay the bare words that TorchServe sends.
    """
    if type(value) in (dict, list):
        return _indented(value, keep_nan)
    if isinstance(value, str):
        return value.encode(), ""
    if isinstance(value, bytes | bytearray):
        return bytes(value), ""
    torch: Any = sys.modules.get("torch")  # There are no tensors unless torch has been imported.
    if issubclass(type(value), getattr(torch, "Tensor", ())):
        # A view is saved with all the memory behind it, which for a batch's row is other clients' results.
        torch.save(value.clone(), buffer := io.BytesIO())
        return buffer.getvalue(), "application/octet-stream"
    return _indented(value, keep_nan)


def loads(data: bytes) -> Any:
    """What `json.loads` gives. orjson reads numbers six times as fast, so it is used where it agrees."""
    if data.translate(_DIGITS_TO_ZERO).find(b"0" * 19) < 0:  # orjson rounds integers beyond 64 bits.
        try:
            return orjson.loads(data)
        except orjson.JSONDecodeError:
            pass  # `json` also takes NaN, a BOM and UTF-16.
    return json.loads(data)


def loads_exactly(data: bytes) -> Any:
    """As `loads`, with a `Numeral` for each float. A decimal needs digits that a float would lose."""
    return json.loads(data, parse_float=Numeral)


def loads_in_turns(data: bytes) -> Any:
    """`loads` for a model's reply, which may be huge. Other threads get the GIL whenever a hook is called."""
    if len(data) <= _MAX_BYTES_IN_ONE_TURN:
        return loads(data)
    return json.loads(
        data,
        object_hook=lambda found: found,
        parse_float=lambda text: float(text),
        parse_int=lambda text: int(text),
    )


def is_json(data: bytes) -> bool:
    """Whether a strict parser reads it."""
    try:
        orjson.loads(data)
    except orjson.JSONDecodeError:
        return False
    return True


def json_object(
    body: bytes, refusal: str = "The body is not JSON", loads: Callable[[bytes], Any] = loads
) -> dict[str, Any]:
    """Raises BadRequest."""
    try:
        value = loads(body)
    except (ValueError, RecursionError) as error:
        raise BadRequest(f"{refusal}: {error}") from None
    if not isinstance(value, dict):
        raise BadRequest("The body must be a JSON object")
    return value


def dumps(value: Any) -> bytes:
    """Indented JSON, in which NaN and the infinities are null."""
    return _indented(value, keep_nan=False)[0]


def flatten(document: dict[str, Any], *keys: str) -> dict[str, Any]:
    """Move the members of the objects under `keys` up to the top, less the null ones. Raises BadRequest."""
    flat = dict(document)
    for key in keys:
        if key in flat and isinstance(flat[key], dict | None):
            for name, value in (flat.pop(key) or {}).items():
                if value is not None and flat.setdefault(name, value) != value:
                    raise BadRequest(f"{name:.80}: given both in {key} and beside it")
    return flat


def plain(value: Any) -> Any:
    """A NumPy or torch value as lists, numbers and text. Raises TypeError for anything else."""
    if not hasattr(value, "tolist"):
        raise TypeError(f"a value of type {type(value).__name__} cannot be sent as JSON")
    if getattr(value, "is_nested", False):
        return [plain(part) for part in value.unbind()]
    kind = getattr(getattr(value, "dtype", None), "kind", "")
    if kind == "M":  # `tolist` gives dates or numbers, according to the unit.
        value = value.astype(str)
    elif kind == "f" and value.dtype.itemsize > 8:  # `tolist` leaves these as they are.
        value = value.astype(float)
    return dense(value).tolist()


def compact(value: Any, simpler: Callable[[Any], Any] = plain) -> bytes:
    """Valid JSON without white space, so NaN and the infinities are null.

    `simpler` converts a value of a type that JSON lacks, or raises TypeError.
    """

    def convert(unknown: Any) -> Any:
        if type(unknown) is Numeral:
            return orjson.Fragment(unknown.text)
        if type(unknown).__name__ in ("ndarray", "float32") and unknown.dtype == "float32":
            # As Python's floats they would gain eight digits that mean nothing.
            return orjson.Fragment(orjson.dumps(unknown.copy()[()], option=orjson.OPT_SERIALIZE_NUMPY))
        return list(unknown) if isinstance(unknown, tuple | set | frozenset) else simpler(unknown)

    try:
        return orjson.dumps(value, default=convert, option=_COMPACT)
    except orjson.JSONEncodeError:
        return orjson.dumps(_spelt_out(value, convert), option=_COMPACT)


def compact_in_turns(value: Any) -> bytes:
    """`compact` for a huge value. Other threads get the GIL between its parts, and while they are joined."""
    return b"".join(_compact_parts(value))


def _compact_parts(value: Any) -> Iterator[bytes]:
    if isinstance(value, dict) and value:
        for index, (key, each) in enumerate(value.items()):
            yield (b"," if index else b"{") + compact({key: 0})[1:-2]
            yield from _compact_parts(each)
        yield b"}"
    elif (isinstance(value, list) or getattr(value, "ndim", 0) > 1) and len(value):
        for start in range(0, len(value), _ITEMS_IN_ONE_TURN):
            yield b"," if start else b"["
            yield compact(value[start : start + _ITEMS_IN_ONE_TURN])[1:-1]
        yield b"]"
    else:
        yield compact(value)


def _spelt_out(value: Any, convert: Callable[[Any], Any]) -> Any:
    """Write what orjson refuses without asking: huge integers, half a surrogate pair and NumPy's keys."""
    if isinstance(value, dict):
        return {_as_key(key, convert): _spelt_out(each, convert) for key, each in value.items()}
    if isinstance(value, list):
        return [_spelt_out(item, convert) for item in value]
    if isinstance(value, int | str):
        return orjson.Fragment(json.dumps(value))
    if value is None or type(value) in (float, orjson.Fragment):
        return value
    return _spelt_out(convert(value), convert)


def _as_key(key: Any, convert: Callable[[Any], Any]) -> Any:
    if hasattr(key, "tolist"):
        return plain(key)
    return key if isinstance(key, _ORJSON_KEYS) else convert(key)


def dense(value: Any) -> Any:
    """A sparse or quantized tensor as an ordinary one. Anything else is returned as it is."""
    if getattr(value, "is_quantized", False):
        return value.dequantize()
    return value.to_dense() if hasattr(value, "is_sparse") else value


def _indented(value: Any, keep_nan: bool) -> tuple[bytes, str]:
    """The very bytes of `json.dumps(value, indent=2)`, which is slow, by way of orjson where it agrees."""
    try:
        data = orjson.dumps(value, default=plain, option=_PLAIN_TYPES_ONLY)
    except orjson.JSONEncodeError:
        return _dumps_slowly(value, keep_nan)
    return _dumps_slowly(value, keep_nan) if _may_differ(data) else (data, JSON)


def _may_differ(data: bytes) -> bool:
    """orjson writes NaN as null, 1e-05 as 0.00001 and 1e-07 as 1e-7, and escapes less."""
    if not data.isascii() or 0x7F in data:
        return True
    # `in` is slower than `find`, since it first tries bytes as a number.
    return data.find(b"null") >= 0 or data.find(b"0.0000") >= 0 or _EXPONENT.search(data) is not None


def _dumps_slowly(value: Any, keep_nan: bool) -> tuple[bytes, str]:
    try:
        return _with_json(value, allow_nan=False), JSON
    except ValueError:  # If NaN was not the cause, the next line raises again.
        loose = _with_json(value)
    if keep_nan:
        return loose, LOOSE_JSON
    return _with_json(json.loads(loose, parse_constant=lambda word: None)), JSON


def _with_json(value: Any, **options: Any) -> bytes:
    try:
        return json.dumps(value, default=plain, indent=2, **options).encode()
    except TypeError:  # `default` is never asked about keys.
        return json.dumps(_with_plain_keys(value), default=plain, indent=2, **options).encode()


def _with_plain_keys(value: Any) -> Any:
    if hasattr(value, "tolist"):
        value = plain(value)
    if isinstance(value, dict):
        return {plain(k) if hasattr(k, "tolist") else k: _with_plain_keys(v) for k, v in value.items()}
    return list(map(_with_plain_keys, value)) if isinstance(value, list | tuple) else value
