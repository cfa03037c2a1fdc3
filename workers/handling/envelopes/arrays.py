"""Between the protocol's tensors and what models take and give: NumPy arrays, torch tensors and lists."""

import operator
import sys
from collections.abc import Collection
from itertools import accumulate
from typing import Any

from workers.errors import BadRequest
from workers.formats import codec
from workers.formats.oip import CODES, Tensor, as_bytes

SPARE_OBJECTS = 2**16  # A request may become so many Python objects, and one more for each of its bytes.

_EXACT_INTEGERS = 2**24  # Any integer below this is an FP32 too.
_KINDS = {"b": "BOOL", "i": "INT", "u": "UINT", "f": "FP"}


def to_numpy(tensor: Tensor) -> Any:
    """A writable array. BYTES elements are `bytes`, and BF16, which NumPy lacks, is widened to FP32."""
    import numpy as np

    try:
        if tensor.datatype == "BYTES":
            return _objects(tensor.strings()).reshape(tensor.shape)
        raw = bytearray(tensor.raw())
    except (ValueError, TypeError) as error:
        problem = f"holds a value that is not {tensor.datatype}: {error}"
        raise BadRequest(f"The tensor {tensor.name!r:.80} {problem}") from None
    if tensor.datatype == "BOOL":
        flat = np.frombuffer(raw, "B") != 0
    elif tensor.datatype == "BF16":
        flat = (np.frombuffer(raw, "<H").astype(np.uint32) << 16).view(np.float32)
    else:
        flat = np.frombuffer(raw, "<" + CODES[tensor.datatype])
    return flat.reshape(tensor.shape)


def to_torch(array: Any, datatype: str, device: Any) -> Any:
    import torch

    return torch.from_numpy(array).to(device, torch.bfloat16 if datatype == "BF16" else None)


def check_objects(tensors: Collection[Tensor], count: int) -> None:
    """Refuse to make `count` objects of about 80 bytes each from tensors that are much smaller.

    A shape such as [65536, 0] or [1000000, 1, 1, 1] costs a client next to nothing.
    """
    size = sum(len(each.data) * (1 if isinstance(each.data, bytes) else 2) for each in tensors)
    if count > SPARE_OBJECTS + size:
        raise BadRequest(
            f"This model takes its inputs row by row, and their shapes make {count} objects of {size} bytes. "
            f"The limit is {SPARE_OBJECTS} and one for each byte; send fewer rows or dimensions"
        )


def count_lists(tensor: Tensor) -> int:
    """How many lists lie inside the one that `to_nested` returns."""
    return sum(accumulate(tensor.shape[:-1], operator.mul))


def to_nested(tensor: Tensor) -> Any:
    """Lists nested to the shape. JSON values stay as they were sent, and BYTES are text where they can be."""
    array = to_numpy(tensor)
    if not isinstance(tensor.data, bytes):
        array = _objects(tensor.data)
    elif tensor.datatype == "BYTES":
        array = _objects([_text(item) for item in array.flat])
    return array.reshape(tensor.shape).tolist()


def is_array(value: Any) -> bool:
    return hasattr(value, "dtype") and hasattr(value, "shape")


def to_tensor(name: str, value: Any, *, raw: bool, floats: str = "FP64", keep_json: bool = False) -> Tensor:
    """Python's floats have no datatype, so they are given `floats`. What is not a number is BYTES.

    With `keep_json`, a JSON reply holds objects as they are rather than as text, as TorchServe's does.
    """
    array, datatype = _typed(value, floats)
    shape = list(array.shape)
    if datatype == "BYTES":
        items = array.reshape(-1).tolist()
        if not raw:
            items = [
                item if keep_json and isinstance(item, dict | list) else _text(as_bytes(item))
                for item in items
            ]
        tensor = Tensor(name, datatype, shape, items)
        if raw or any(isinstance(item, bytes) for item in items):  # JSON cannot hold these.
            tensor.data = tensor.raw()
        return tensor
    if not raw:
        return Tensor(name, datatype, shape, array.reshape(-1).tolist())
    if datatype == "BF16":
        array = array.view("uint32") >> 16
    return Tensor(name, datatype, shape, array.astype("<" + CODES[datatype], copy=False).tobytes())


def datatype_of(dtype: Any) -> str:
    """For a NumPy or a torch dtype."""
    import numpy as np

    name = str(dtype).removeprefix("torch.")
    if name == "bfloat16":
        return "BF16"
    dtype = dtype if isinstance(dtype, np.dtype) else np.dtype(name)
    if dtype.kind in "OSUT":
        return "BYTES"
    datatype = "BOOL" if dtype.kind == "b" else f"{_KINDS.get(dtype.kind)}{dtype.itemsize * 8}"
    if datatype not in CODES:
        raise ValueError(f"the protocol has no datatype for {name}")
    return datatype


def _typed(value: Any, floats: str) -> tuple[Any, str]:
    """An array of the value, and its datatype."""
    import numpy as np

    torch = sys.modules.get("torch")
    if getattr(value, "is_nested", False):
        value = value.unbind()
    if torch is not None and isinstance(value, torch.Tensor):
        value = codec.dense(value)
        if value.is_floating_point() and value.itemsize == 1:  # The protocol has no floats of 8 bits.
            value = value.float()
        datatype = datatype_of(value.dtype)
        return (value.float() if datatype == "BF16" else value).numpy(force=True), datatype
    if is_array(value):
        if value.dtype.kind not in "MV" and value.dtype != np.longdouble:
            return np.asarray(value), datatype_of(value.dtype)
        value = codec.plain(value)
    shape, items = _unnest(value)
    if items and all(map(is_array, items)):
        parts = [_typed(item, floats) for item in items]
        if len({(array.shape, datatype) for array, datatype in parts}) == 1:
            return np.stack([array for array, _ in parts]).reshape(*shape, *parts[0][0].shape), parts[0][1]
    if any(hasattr(kind, "dtype") for kind in set(map(type, items))):
        # They make no one tensor, so they go as their lists would.
        lists = _objects([codec.plain(item) if is_array(item) else item for item in items])
        return _typed(lists.reshape(shape).tolist(), floats)
    if not all(isinstance(item, int | float) for item in items):
        return _objects(items).reshape(shape or [1]), "BYTES"
    array = np.array(items).reshape(shape or [1])
    if array.dtype == np.float64:
        array = array.astype(CODES[floats])
        if (np.abs(array) >= _EXACT_INTEGERS).any() and any(
            isinstance(item, int) and item != kept
            for item, kept in zip(items, array.ravel().tolist(), strict=True)
        ):
            return _objects(items).reshape(array.shape), "BYTES"  # As floats, its integers would lose digits.
        return array, floats
    return array, datatype_of(array.dtype)


def _unnest(value: Any) -> tuple[list[int], list[Any]]:
    """The shape of nested lists, as deep as they are even, and what lies at that depth."""
    shape, items = [], [value]
    while items and all(isinstance(item, list | tuple) and len(item) == len(items[0]) for item in items):
        shape.append(len(items[0]))
        items = [inner for item in items for inner in item]
    return shape, items


def _objects(items: list[Any]) -> Any:
    import numpy as np

    return np.fromiter(items, object, len(items))


def _text(item: bytes) -> str | bytes:
    try:
        return item.decode()
    except UnicodeDecodeError:
        return item
