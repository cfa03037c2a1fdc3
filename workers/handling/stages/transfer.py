"""What a helper prepared, on its way to the worker: tensors by shared memory, and the rest by pickle."""

import io
import mmap
import pickle
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

# For each helper. It has no name, so it needs no /dev/shm, which Docker keeps small and macOS lacks.
# Only the pages that get used take memory, and what does not fit goes through the socket.
SHARED_BYTES = 2**28
MIN_SHARED_ARRAY_BYTES = 2**12

Stored = tuple[Any, tuple[int, ...], int | bytes]  # A dtype, a shape, and an offset or the data itself.


class Parted(NamedTuple):
    """A value, with its tensors and large arrays taken out."""

    rest: bytes
    arrays: list[Any]

    @classmethod
    def of(cls, value: Any) -> "Parted":
        pickler = _Pickler(file := io.BytesIO())
        pickler.dump(value)
        return cls(file.getvalue(), pickler.arrays)

    def joined(self) -> Any:
        return _Unpickler(self.rest, self.arrays.__getitem__).load()


def store(arrays: Sequence[Any], memory: mmap.mmap) -> list[Stored]:
    stored: list[Stored] = []
    offset = 0
    for array in arrays:
        data = _bytes_of(array)
        if offset + len(data) > len(memory):
            stored.append((array.dtype, tuple(array.shape), data.tobytes()))
        else:
            memory[offset : offset + len(data)] = data
            stored.append((array.dtype, tuple(array.shape), offset))
            offset += len(data)
    return stored


def fetch(stored: Sequence[Stored], memory: mmap.mmap, *, pinned: bool) -> list[Any]:
    """Copies, so the helper can go on at once. numpy makes them, with neither the GIL nor torch's threads."""
    arrays = []
    for dtype, shape, place in stored:
        import numpy as np

        if isinstance(dtype, np.dtype):
            arrays.append(np.empty(shape, dtype))
        else:
            arrays.append(sys.modules["torch"].empty(shape, dtype=dtype, device="cpu", pin_memory=pinned))
        target = _bytes_of(arrays[-1])
        source, offset = (memory, place) if isinstance(place, int) else (place, 0)
        target[:] = np.frombuffer(source, np.uint8, len(target), offset)
    return arrays


def _bytes_of(array: Any) -> Any:
    """A view of its memory, if that is contiguous."""
    import numpy as np

    if isinstance(array, np.ndarray):
        return np.ascontiguousarray(array).reshape(-1).view(np.uint8)
    if not array.numel():
        return np.empty(0, np.uint8)
    flat = array.resolve_conj().resolve_neg().contiguous().as_strided([array.numel()], [1])
    return flat.view(sys.modules["torch"].uint8).numpy()


class _Pickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self.arrays: list[Any] = []
        self._numpy: Any = sys.modules.get("numpy")
        self._torch: Any = sys.modules.get("torch")

    def reducer_override(self, value: Any) -> Any:
        if self._numpy and type(value) is self._numpy.ndarray:
            apart = value.dtype.kind in "biufc" and value.nbytes >= MIN_SHARED_ARRAY_BYTES
        elif self._torch and type(value) is self._torch.Tensor:
            is_special = value.requires_grad or value.is_quantized or value.is_nested
            apart = value.layout is self._torch.strided and not is_special
        else:
            apart = False
        if not apart:
            return NotImplemented
        self.arrays.append(value)
        return _array_number, (len(self.arrays) - 1,)


def _array_number(index: int) -> Any:
    """Marks an array's place in a pickle."""


class _Unpickler(pickle.Unpickler):
    def __init__(self, rest: bytes, array: Callable[[int], Any]) -> None:
        super().__init__(io.BytesIO(rest))
        self._array = array

    def find_class(self, module: str, name: str) -> Any:
        marker = (module, name) == (__name__, _array_number.__name__)
        return self._array if marker else super().find_class(module, name)
