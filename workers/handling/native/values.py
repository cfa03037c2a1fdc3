"""A request's bytes as text, JSON, files and arrays, and the refusal of what is none of those."""

import importlib
import io
import json
import math
import re
from collections.abc import Callable, Sequence
from typing import Any, get_args

from relight import HTTPError, Upload
from ts._decoding import to_text
from workers.errors import MAX_PROBLEMS
from workers.formats import codec
from workers.formats.oip import MAX_EMPTY_SIZE
from workers.handling.native.annotations import Kind, class_names
from workers.messages import Field

MAX_ITEMS = 4096  # In one request that holds several, such as KServe's instances.

Loads = Callable[[bytes], Any]

_NPY = b"\x93NUMPY"
_LONG_WHOLE_NUMBER = re.compile(r"(-?[0-9]{16,19})\.0+")  # Pydantic makes no integer of a longer float.
_POINT_AFTER_LONG_NUMBER = re.compile(rb"\.0(?<=[0-9]{16}\.0)")  # The point is quick to find.
_NOT_A_FILE = "Input should be a file, or in JSON a base64 string"
_NOT_AN_ARRAY = "Input should be an array of numbers with rows of one length, as JSON or as a .npy file"


class Misfit(Exception):
    """A value cannot be what its annotation asks for. `path` leads to it from the arguments.

    An empty `message` says that the name is unknown.
    """

    def __init__(self, message: str, *path: str | int) -> None:
        self.message = message
        self.path = path


def refusal(problems: Sequence[tuple[str, str | None]], count: int = 0) -> HTTPError:
    """The 422 for some names, each with what is wrong with its value, or None if the name is unknown.

    `count` is how many problems there are, if these are only the first.
    """
    lines = [
        f"{name or 'body':.300}: {problem:.300}"
        if problem
        else f"This model does not take the parameter {name!r:.300}"
        for name, problem in problems[:MAX_PROBLEMS]
    ]
    if more := (count or len(problems)) - len(lines):
        lines.append(f"and {more} more")
    return HTTPError(422, "; ".join(lines))


def check_count(items: int) -> None:
    if items > MAX_ITEMS:
        raise HTTPError(400, f"One request may hold at most {MAX_ITEMS} items, and this has {items}")


def at(key: str | int, convert: Callable[..., Any], *arguments: Any) -> Any:
    """Convert the value under `key`, which a misfit then names."""
    try:
        return convert(*arguments)
    except Misfit as misfit:
        raise Misfit(misfit.message, key, *misfit.path) from None


def is_json(content_type: str) -> bool:
    return content_type.lower().endswith(("application/json", "+json"))


def is_text(content_type: str) -> bool:
    return content_type.lower().startswith("text/")


def may_round_integers(data: bytes) -> bool:
    """Whether this JSON may spell a large integer with a fraction of zero, as SQL's `numeric` does."""
    return _POINT_AFTER_LONG_NUMBER.search(data) is not None


def loads_whole_numbers(data: bytes) -> Any:
    return json.loads(data, parse_float=read_number) if may_round_integers(data) else codec.loads(data)


def read_number(text: str) -> float:
    """The float that JSON's text spells, unless that is a whole number which a float would round."""
    whole = _LONG_WHOLE_NUMBER.fullmatch(text)
    return int(whole[1]) if whole and int(whole[1]) != float(text) else float(text)


def read_json(data: bytes, loads: Loads = codec.loads) -> Any:
    try:
        return loads(data)
    except (ValueError, RecursionError) as error:
        raise Misfit(f"Invalid JSON: {error}") from None


def collection_in(data: bytes, loads: Loads = codec.loads) -> dict[str, Any] | list[Any] | None:
    """The JSON object or list that these bytes spell, if they do."""
    try:
        value = loads(data)
    except (ValueError, RecursionError):
        return None
    return value if isinstance(value, dict | list) else None


def read_text(field: Field) -> str:
    """A file or a body may have been saved with a byte-order mark. Any other field is its text in UTF-8."""
    try:
        return to_text(field.data) if field.filename or field.content_type else field.data.decode()
    except UnicodeDecodeError as error:
        raise Misfit(f"Input should be {error.encoding} text: {error.reason}") from None


def read_file(kind: Kind, annotation: Any, value: Any, upright: bool) -> Any:
    """The object that an annotation asks for, from a `Field` or from JSON."""
    if kind is Kind.ARRAY:
        return _as_annotated(annotation, value)
    file = file_in(value)
    if kind is Kind.IMAGE:
        from ts._pictures import UnreadablePicture, read_picture  # Most handlers do without Pillow.

        try:
            return read_picture(file.data, upright=upright)
        except UnreadablePicture as error:
            raise Misfit(str(error)) from None
    return file.data if kind is Kind.BYTES else _upload(annotation, file)


def file_in(value: Any) -> Field:
    """In JSON a file is base64: bare, in a `data:` URL, or under the key "b64", as KServe has it."""
    if isinstance(value, Field):
        return value
    text = value.get("b64") if isinstance(value, dict) else value
    if not isinstance(text, str):
        raise Misfit(_NOT_A_FILE)
    try:
        return Field("", codec.from_base64(text), text.rpartition(";base64,")[0].removeprefix("data:"))
    except ValueError as error:
        raise Misfit(f"{_NOT_A_FILE}: {error}") from None


def _upload(cls: Any, file: Field) -> Any:
    """Ours, or Starlette's `UploadFile`."""
    content_type = file.content_type or "application/octet-stream"
    if issubclass(cls, Upload):
        return cls(file.data, content_type, file.filename)
    raw = [(b"content-type", content_type.encode(errors="replace"))]
    headers = importlib.import_module("starlette.datastructures").Headers(raw=raw)
    return cls(io.BytesIO(file.data), size=len(file.data), filename=file.filename, headers=headers)


def _as_annotated(annotation: Any, value: Any) -> Any:
    import numpy as np

    if isinstance(value, Field):
        value = read_npy(value.data) if value.data.startswith(_NPY) else read_json(value.data)
    array = value if isinstance(value, np.ndarray) else _from_lists(value)
    if array.dtype.kind not in "biuf" or array.itemsize > 8:
        raise Misfit(_NOT_AN_ARRAY)
    if "torch.Tensor" in class_names(annotation):
        torch = importlib.import_module("torch")
        tensor = torch.from_numpy(array.astype(array.dtype.newbyteorder("="), copy=False))
        is_from_json = array is not value  # Its floats have no width, and weights have torch's default.
        return tensor.to(torch.get_default_dtype()) if is_from_json and array.dtype.kind == "f" else tensor
    dtype = dtype_of(annotation)
    if dtype is None or dtype == array.dtype:
        return array
    with np.errstate(all="ignore"):
        converted = array.astype(dtype)
    if dtype.kind != "f" and not np.array_equal(converted, array):
        raise Misfit(f"Input should hold only values of type {dtype}")
    return converted


def _from_lists(value: Any) -> Any:
    """The elements are checked first, since one long string would make NumPy give each that much room."""
    import numpy as np

    try:
        if set(map(type, np.array(value, object).ravel())) <= {int, float, bool, codec.Numeral}:
            return np.array(value)
    except ValueError:
        pass
    raise Misfit(_NOT_AN_ARRAY)


def dtype_of(annotation: Any) -> Any:
    """The dtype that `NDArray[np.float32]` names, or None."""
    import numpy as np

    scalars = [scalar for dtype in get_args(annotation)[1:] for scalar in get_args(dtype)]
    return np.dtype(scalars[0]) if scalars and scalars[0] in np.sctypeDict.values() else None


def read_npy(data: bytes) -> Any:
    """This is not `np.load`, which allocates whatever size the header claims before it reads."""
    from numpy import frombuffer
    from numpy.lib.format import read_array_header_1_0, read_array_header_2_0, read_magic

    file = io.BytesIO(data)
    try:
        read_header = read_array_header_1_0 if read_magic(file) == (1, 0) else read_array_header_2_0
        shape, fortran_order, dtype = read_header(file)
        if 0 in shape and math.prod(filter(None, shape)) > MAX_EMPTY_SIZE:
            raise ValueError(f"an empty array may have at most {MAX_EMPTY_SIZE} rows")
        flat = frombuffer(bytearray(data), dtype, math.prod(shape), file.tell())
        return flat.reshape(shape, order="F" if fortran_order else "C")
    except Exception as error:  # NumPy parses the header as Python, with all the errors that this has.
        raise Misfit(f"Invalid .npy file: {error}") from None
