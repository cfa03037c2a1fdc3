"""From a request's fields and JSON to the values that pydantic validates, files and arrays among them."""

import enum
import importlib
import inspect
import io
import math
from collections.abc import Callable, Sequence
from typing import Any, Literal, get_args, get_origin

from relight import HTTPError, Upload
from ts._decoding import to_text
from workers.formats import codec
from workers.formats.oip import MAX_EMPTY_SIZE
from workers.handling.native.annotations import (
    FILES,
    SCALARS,
    Kind,
    bare,
    class_names,
    item_of,
    kind_of,
    members_of,
)
from workers.messages import Field

MAX_PROBLEMS = 10  # In one 422. The rest are counted.
MAX_ITEMS = 4096  # In one request that holds several, such as KServe's instances.

# Turns the files in a value, at any depth, into the objects that pydantic cannot make by itself.
FileReader = Callable[[Any], Any]

_NPY = b"\x93NUMPY"
_NOT_A_FILE = "Input should be a file, or in JSON a base64 string"
_NOT_AN_ARRAY = "Input should be an array of numbers with rows of one length, as JSON or as a .npy file"


class Misfit(Exception):
    """A value cannot be what its annotation asks for. `path` leads to it from the arguments."""

    def __init__(self, message: str, *path: str | int) -> None:
        self.message = message
        self.path = path


def refusal(problems: Sequence[tuple[str, str | None]]) -> HTTPError:
    """The 422 for some names, each with what is wrong with its value, or None if the name is unknown."""
    lines = [
        f"{name or 'body':.300}: {problem:.300}"
        if problem
        else f"This model does not take the parameter {name!r:.300}"
        for name, problem in problems[:MAX_PROBLEMS]
    ]
    if len(problems) > MAX_PROBLEMS:
        lines.append(f"and {len(problems) - MAX_PROBLEMS} more")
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


def read_json(data: bytes) -> Any:
    try:
        return codec.loads(data)
    except (ValueError, RecursionError) as error:
        raise Misfit(f"Invalid JSON: {error}") from None


def collection_in(data: bytes) -> dict[str, Any] | list[Any] | None:
    """The JSON object or list that these bytes spell, if they do."""
    try:
        value = codec.loads(data)
    except (ValueError, RecursionError):
        return None
    return value if isinstance(value, dict | list) else None


def read_text(data: bytes) -> str:
    try:
        return to_text(data)
    except UnicodeDecodeError as error:
        raise Misfit(f"Input should be {error.encoding} text: {error.reason}") from None


def from_fields(annotation: Any, kind: Kind, fields: Sequence[Field]) -> Any:
    """The value of the fields that share a name. A file stays a `Field`, for `file_reader`."""
    field = fields[-1]
    if kind is Kind.TEXTS:
        whole = None if len(fields) > 1 or is_text(field.content_type) else collection_in(field.data)
        if isinstance(whole, list):
            return whole
        return [read_text(each.data) for each in fields] if len(fields) > 1 else read_text(field.data)
    if kind is Kind.LIST:
        item_kind = kind_of(item := item_of(annotation))
        whole = collection_in(field.data) if len(fields) == 1 and item_kind not in FILES else None
        if isinstance(whole, list):
            return whole
        return [at(index, from_fields, item, item_kind, [each]) for index, each in enumerate(fields)]
    if len(fields) > 1 and (field.filename or len(set(fields)) > 1):  # The same text twice loses nothing.
        raise Misfit(f"Input should be sent once, not {len(fields)} times")
    if kind in FILES:
        return field
    if kind in SCALARS:
        text = read_text(field.data)
        return text if kind is Kind.TEXT else _choices(annotation).get(text.strip(), text.strip())
    if kind is Kind.RECORD or is_json(field.content_type):
        return read_json(field.data)
    if (collection := collection_in(field.data)) is not None:
        return collection
    try:
        return read_text(field.data)
    except Misfit:
        return field.data


def _choices(annotation: Any) -> dict[str, Any]:
    """A query has only text, and pydantic does not take "2" for `Literal[2]`."""
    annotation = bare(annotation)
    if inspect.isclass(annotation) and issubclass(annotation, enum.Enum):
        return {str(member.value): member for member in annotation}
    return {str(each): each for each in get_args(annotation)} if get_origin(annotation) is Literal else {}


def file_reader(members: dict[str, Any], upright: bool, within: tuple[Any, ...] = ()) -> FileReader | None:
    """For a dict with these annotations. None if it can hold no file."""
    readers = {name: found for name, each in members.items() if (found := _reader_of(each, upright, within))}

    def read(value: Any) -> Any:
        if not isinstance(value, dict):
            return value  # Validation will say what is wrong with it.
        return value | {name: at(name, readers[name], value[name]) for name in readers if name in value}

    return read if readers else None


def _reader_of(annotation: Any, upright: bool, within: tuple[Any, ...]) -> FileReader | None:
    annotation, kind = bare(annotation), kind_of(annotation)
    if kind is Kind.BYTES and within and hasattr(within[-1], "model_fields"):
        # A pydantic model has its own rule for bytes in JSON.
        return lambda value: value.data if isinstance(value, Field) else value
    if kind in FILES:
        return lambda value: None if value is None else _read_file(kind, annotation, value, upright)
    if kind is Kind.RECORD and annotation not in within:
        return file_reader(members_of(annotation), upright, (*within, annotation))
    if kind is Kind.LIST and (item := _reader_of(item_of(annotation), upright, within)):
        return lambda value: (
            [at(n, item, each) for n, each in enumerate(value)] if isinstance(value, list) else value
        )
    if get_origin(annotation) is dict and (held := _reader_of(get_args(annotation)[-1], upright, within)):
        return lambda value: (
            {key: at(key, held, value[key]) for key in value} if isinstance(value, dict) else value
        )
    return None


def _read_file(kind: Kind, annotation: Any, value: Any, upright: bool) -> Any:
    if kind is Kind.ARRAY:
        return _as_annotated(annotation, value)
    file = _file(value)
    if kind is Kind.IMAGE:
        from ts._pictures import UnreadablePicture, read_picture  # Most handlers do without Pillow.

        try:
            return read_picture(file.data, upright=upright)
        except UnreadablePicture as error:
            raise Misfit(str(error)) from None
    return file.data if kind is Kind.BYTES else _upload(annotation, file)


def _file(value: Any) -> Field:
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
        if set(map(type, np.array(value, object).ravel())) <= {int, float, bool}:
            return np.array(value)
    except ValueError:
        pass
    raise Misfit(_NOT_AN_ARRAY)


def dtype_of(annotation: Any) -> Any:
    """The dtype that `NDArray[np.float32]` names, or None."""
    import numpy as np

    scalars = [scalar for dtype in get_args(bare(annotation))[1:] for scalar in get_args(dtype)]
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
