"""The inputs that pydantic cannot make by itself: bytes, uploads, images, arrays and tensors."""

import importlib
import io
import math
from collections.abc import Callable
from typing import Any, get_args, get_origin

from relight import Upload
from workers.formats import codec
from workers.formats.oip import MAX_EMPTY_SIZE
from workers.handling.native.annotations import FILES, Kind, bare, class_names, item_of, kind_of, members_of
from workers.handling.native.values import Misfit, at, read_json
from workers.messages import Field

Reader = Callable[[Any], Any]

_NPY = b"\x93NUMPY"
_NOT_A_FILE = "Input should be a file, or in JSON a base64 string"
_NOT_AN_ARRAY = "Input should be an array of numbers with rows of one length, as JSON or as a .npy file"


class Readers:
    """Makes the functions that turn the files in a value, at any depth, into their objects."""

    def __init__(self, *, upright: bool) -> None:
        self._upright = upright

    def for_members(self, members: dict[str, Any], within: tuple[Any, ...] = ()) -> Reader | None:
        """For a dict with these annotations. None if it can hold no file."""
        readers = {name: found for name, each in members.items() if (found := self._for(each, within))}

        def read(value: Any) -> Any:
            if not isinstance(value, dict):
                return value  # Validation will say what is wrong with it.
            return value | {name: at(name, readers[name], value[name]) for name in readers if name in value}

        return read if readers else None

    def _for(self, annotation: Any, within: tuple[Any, ...]) -> Reader | None:
        annotation, kind = bare(annotation), kind_of(annotation)
        if kind is Kind.BYTES and within and hasattr(within[-1], "model_fields"):
            # A pydantic model has its own rule for bytes in JSON.
            return lambda value: value.data if isinstance(value, Field) else value
        if kind in FILES:
            return lambda value: None if value is None else self._read(kind, annotation, value)
        if kind is Kind.RECORD and annotation not in within:
            return self.for_members(members_of(annotation), (*within, annotation))
        if kind is Kind.LIST and (item := self._for(item_of(annotation), within)):
            return lambda value: (
                [at(n, item, each) for n, each in enumerate(value)] if isinstance(value, list) else value
            )
        if get_origin(annotation) is dict and (held := self._for(get_args(annotation)[-1], within)):
            return lambda value: (
                {key: at(key, held, value[key]) for key in value} if isinstance(value, dict) else value
            )
        return None

    def _read(self, kind: Kind, annotation: Any, value: Any) -> Any:
        if kind is Kind.ARRAY:
            return _as_annotated(annotation, value)
        file = _file(value)
        if kind is Kind.IMAGE:
            from ts._pictures import UnreadablePicture, read_picture  # Most handlers do without Pillow.

            try:
                return read_picture(file.data, upright=self._upright)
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
