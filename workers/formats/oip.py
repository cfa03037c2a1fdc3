"""The messages of the Open Inference Protocol: a JSON header, and then any raw tensors, in order.

REST and gRPC share this, and the server itself uses it, so it needs neither HTTP nor NumPy.
"""

import json
import math
import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from ts._rows import PAYLOAD_NAMES, payload
from workers.errors import BadRequest
from workers.formats import codec, outline
from workers.messages import Request

HEADER_LENGTH = "inference-header-content-length"  # It gives the JSON's length when raw tensors follow.
MAX_TENSORS = 1000
MAX_RANK = 32
MAX_EMPTY_SIZE = 2**16  # An empty tensor takes no room in a request, however many empty rows it claims.
_VALUES_IN_A_TURN = 2**16  # One call into C keeps the GIL, so it is given no more than these.

# Each datatype's code in `struct` and in NumPy. BF16 is the upper half of an FP32.
CODES = {
    "BOOL": "?",
    "UINT8": "B",
    "UINT16": "H",
    "UINT32": "I",
    "UINT64": "Q",
    "INT8": "b",
    "INT16": "h",
    "INT32": "i",
    "INT64": "q",
    "FP16": "e",
    "BF16": "H",
    "FP32": "f",
    "FP64": "d",
    "BYTES": "",
}
_LENGTH = struct.Struct("<I")


@dataclass(slots=True)
class Tensor:
    name: str
    datatype: str
    shape: list[int]
    data: bytes | list[Any]  # Raw (little-endian, row-major), or a flat list of values.
    parameters: dict[str, Any] = field(default_factory=dict)

    def raw(self) -> bytes:
        """Raises ValueError if a value does not fit the datatype."""
        if isinstance(self.data, bytes):
            return self.data
        return pack(self.datatype, self.data)

    def strings(self) -> list[bytes]:
        """The elements of a BYTES tensor. Raises ValueError if they are cut short."""
        if not isinstance(self.data, bytes):
            return [as_bytes(item) for item in self.data]
        items, position = [], 0
        while position < len(self.data):
            start = position + _LENGTH.size
            position = start + int.from_bytes(self.data[position:start], "little")
            if position > len(self.data):
                raise ValueError("an element is shorter than its length says")
            items.append(self.data[start:position])
        return items


@dataclass(slots=True)
class Message:
    """A request, whose tensors are its inputs, or a reply, whose tensors are its outputs."""

    tensors: list[Tensor]
    id: str = ""
    parameters: dict[str, Any] = field(default_factory=dict)
    outputs: dict[str, dict[str, Any]] = field(default_factory=dict)  # Those asked for, with parameters.
    model_name: str = ""
    model_version: str = ""


def pack(datatype: str, values: Sequence[Any]) -> bytes:
    """A tensor's raw data. Raises ValueError if a value does not fit the datatype."""
    if len(values) > _VALUES_IN_A_TURN:
        starts = range(0, len(values), _VALUES_IN_A_TURN)
        return b"".join(pack(datatype, values[start : start + _VALUES_IN_A_TURN]) for start in starts)
    if datatype == "BYTES":
        return b"".join(_LENGTH.pack(len(item)) + item for item in map(as_bytes, values))
    if datatype == "BOOL" and not all(value in (0, 1) for value in values):
        raise ValueError("a BOOL is true or false")
    try:
        if datatype == "BF16":
            return memoryview(struct.pack(f"<{len(values)}f", *values)).cast("H")[1::2].tobytes()
        return struct.pack(f"<{len(values)}{CODES[datatype]}", *values)
    except (struct.error, OverflowError) as error:
        raise ValueError(str(error)) from None


def as_bytes(value: Any) -> bytes:
    """An element of a BYTES tensor. Whatever is not text or bytes already is JSON."""
    if isinstance(value, str | bytes | bytearray):
        return value.encode() if isinstance(value, str) else bytes(value)
    return codec.compact(value)


def encode(message: Message, key: str) -> tuple[bytes, int | None]:
    """The body, and its header's length if any tensor is raw. `key` is "inputs" or "outputs"."""
    document: dict[str, Any] = {
        name: value
        for name in ("id", "model_name", "model_version", "parameters")
        if (value := getattr(message, name))
    }
    document[key] = [_describe(tensor) for tensor in message.tensors]
    if message.outputs:
        document["outputs"] = [{"name": name, "parameters": rest} for name, rest in message.outputs.items()]
    # Only our own code reads a request, so NaN can stay in it.
    header = json.dumps(document).encode() if key == "inputs" else codec.compact(document)
    raw = [tensor.data for tensor in message.tensors if isinstance(tensor.data, bytes)]
    return b"".join([header, *raw]), len(header) if raw else None


def _describe(tensor: Tensor) -> dict[str, Any]:
    entry: dict[str, Any] = {"name": tensor.name, "datatype": tensor.datatype, "shape": tensor.shape}
    if isinstance(tensor.data, bytes):
        return entry | {"parameters": tensor.parameters | {"binary_data_size": len(tensor.data)}}
    return entry | ({"parameters": tensor.parameters} if tensor.parameters else {}) | {"data": tensor.data}


def body_of(request: Request) -> bytes:
    """The message in a request. Raises BadRequest if there are several."""
    if len(names := [each.name for each in request.fields if each.name in PAYLOAD_NAMES and each.data]) > 1:
        raise BadRequest(f"This route reads one message, and the request has another in {names[1]!r}")
    return bytes(payload({each.name: each.data for each in request.fields}, b""))


def header_length_of(request: Request) -> bytes | None:
    return dict(request.headers).get(HEADER_LENGTH.encode())


def parameters_of(request: Request) -> dict[str, Any]:
    """A request's own parameters, without reading its tensors. Raises BadRequest."""
    header, _ = _cut(body_of(request), header_length_of(request))
    if len(header) > outline.MAX_STRUCTURE:
        header = outline.shallow(header, depth=2)
        outline.refuse_many_values(header, "Send fewer parameters; tensors do not count")
    return _parameters(codec.json_object(header))


def split(
    body: bytes, header_length: bytes | None, loads: Callable[[bytes], Any] = codec.loads
) -> tuple[dict[str, Any], memoryview]:
    """The header and the raw data. `header_length` is as the client sent it."""
    header, raw = _cut(body, header_length)
    return codec.json_object(header, loads=loads), raw


def _cut(body: bytes, header_length: bytes | None) -> tuple[bytes, memoryview]:
    length = len(body)
    if header_length is not None:
        if not header_length.isdigit() or len(header_length) > 18 or int(header_length) > length:
            raise BadRequest(f"Inference-Header-Content-Length must be a number up to the body's {length}")
        length = int(header_length)
    return body[:length], memoryview(body)[length:]


def parse(document: dict[str, Any], raw: memoryview, key: str) -> Message:
    """Raises BadRequest unless every tensor is whole and has as many elements as its shape says."""
    entries = _named(document.get(key), key)
    if not entries:
        raise BadRequest(f'The body needs "{key}", a list of one or more tensors')
    tensors = []
    for name, entry in entries.items():
        try:
            tensors.append(tensor := _tensor(entry, raw))
        except ValueError as error:
            raise BadRequest(f"The tensor {name!r:.80} is malformed: {error}") from None
        raw = raw[len(tensor.data) :] if isinstance(tensor.data, bytes) else raw
    if raw:
        raise BadRequest(f"{len(raw)} bytes follow the last tensor; check each binary_data_size")
    asked = _named(document.get("outputs"), "outputs") if key == "inputs" else {}
    outputs = {name: _parameters(entry) for name, entry in asked.items()}
    return Message(tensors, str(document.get("id") or ""), _parameters(document), outputs)


def _named(entries: Any, key: str) -> dict[str, dict[str, Any]]:
    entries = [] if entries is None else entries
    if not isinstance(entries, list) or len(entries) > MAX_TENSORS:
        raise BadRequest(f'"{key}" must be a list of at most {MAX_TENSORS} objects')
    if not all(isinstance(entry, dict) and isinstance(entry.get("name"), str) for entry in entries):
        raise BadRequest(f'Each of "{key}" must be an object with a "name"')
    named = {entry["name"]: entry for entry in entries}
    if len(named) != len(entries):
        raise BadRequest(f'Two of "{key}" have the same name')
    return named


def _parameters(holder: dict[str, Any]) -> dict[str, Any]:
    parameters = holder.get("parameters") or {}
    if not isinstance(parameters, dict):
        raise BadRequest('"parameters" must be an object')
    return dict(parameters)


def _tensor(entry: dict[str, Any], raw: memoryview) -> Tensor:
    datatype, parameters = entry.get("datatype"), _parameters(entry)
    if not isinstance(datatype, str) or datatype not in CODES:
        raise ValueError(f"its datatype is {datatype!r:.40}, not one of {', '.join(CODES)}")
    if "shared_memory_region" in parameters:
        raise ValueError("shared memory is not supported")
    size = parameters.pop("binary_data_size", None)
    if size is not None and (type(size) is not int or not 0 <= size <= len(raw)):
        raise ValueError(f"its binary_data_size is {size!r:.40}, but {len(raw)} bytes of raw data are left")
    data = _flat(entry.get("data")) if size is None else bytes(raw[:size])
    tensor = Tensor(entry["name"], datatype, [], data, parameters)
    tensor.shape = _shape(entry.get("shape"), _count(tensor))
    return tensor


def _flat(data: Any) -> list[Any]:
    if isinstance(data, str):  # The specification has no such form, but TorchServe takes it.
        return [data]
    if not isinstance(data, list):
        raise ValueError('it needs "data", a list, or the parameter binary_data_size')
    flat: list[Any] = data
    while flat and isinstance(flat[0], list):
        if not all(isinstance(row, list) and len(row) == len(flat[0]) for row in flat):
            raise ValueError("its nested lists are uneven")
        flat = [value for row in flat for value in row]
    return flat


def _count(tensor: Tensor) -> int:
    if not isinstance(tensor.data, bytes):
        return len(tensor.data)
    if tensor.datatype == "BYTES":
        return len(tensor.strings())
    count, rest = divmod(len(tensor.data), struct.calcsize("<" + CODES[tensor.datatype]))
    if rest:
        raise ValueError(f"{len(tensor.data)} bytes are not a whole number of {tensor.datatype} values")
    return count


def _shape(shape: Any, count: int) -> list[int]:
    """One size may be -1, for whatever fits: KServe's examples for TorchServe send that."""
    shape = [shape] if shape == -1 else shape
    if not isinstance(shape, list) or len(shape) > MAX_RANK:
        raise ValueError(f"its shape must be a list of at most {MAX_RANK} sizes")
    if not all(type(size) is int and -1 <= size < 2**63 for size in shape) or shape.count(-1) > 1:
        raise ValueError("its shape must hold whole numbers, none negative")
    known = abs(math.prod(shape))
    sizes = [count // max(known, 1) if size == -1 else size for size in shape]
    if math.prod(sizes) != count:
        raise ValueError(f"it has {count} values, which do not fit the shape {shape}")
    if not count and math.prod(size or 1 for size in sizes) > MAX_EMPTY_SIZE:
        raise ValueError(f"it is empty, so its other sizes may multiply to {MAX_EMPTY_SIZE} at most")
    return sizes
