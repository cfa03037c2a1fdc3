"""Let the workers of a CPU model keep one copy of its weights between them.

The first to load writes its tensors to a file of the server's. Each worker then maps that file privately, so
a page is copied only for a worker that writes to it. The user's own files are never mapped, since saving
over one would change or crash the workers that are running.
"""

import fcntl
import hashlib
import itertools
import mmap
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from ts._optimize.optimizer import Optimizer, Unsafe
from ts._optimize.state import is_dense

SHARED_WEIGHTS = "shared weights"
MIN_MODEL_BYTES = 16 * 2**20  # Less is nothing beside what a worker takes anyway.
MIN_TENSOR_BYTES = 16 * 2**10
_ALIGNMENT = 64  # As torch's allocator has it, so that the same kernels run.

Aliases = list[torch.Tensor]  # Those that look into one storage, such as tied weights.


def share_weights(model: Any, context: Any, private: Sequence[torch.Tensor] = ()) -> None:
    """Call it straight after loading `model`. It does nothing unless the server offers a folder.

    The `private` tensors are left out, since they are known to differ between workers.
    """
    properties = context.system_properties
    if "weights_dir" not in properties or not isinstance(model, torch.nn.Module):
        return
    optimizer = Optimizer.of(context)
    optimizer.has_siblings = bool(properties["weights_dir"])
    if not (groups := anonymous_weights(model, optimizer, private)):
        return
    if not properties["weights_dir"]:
        optimizer.unshared_weights = True
        optimizer.leave_out(SHARED_WEIGHTS, "the model has one worker")
        return
    try:
        (mapped := MappedCopy(groups, Path(properties["weights_dir"]))).adopt()
        if mapped.differing:
            raise Unsafe(f"{mapped.differing} of its {len(groups)} tensors differ from another worker's")
    except (OSError, RuntimeError, Unsafe) as error:
        optimizer.drop(SHARED_WEIGHTS, error)
    else:
        optimizer.use(SHARED_WEIGHTS)


def anonymous_weights(
    model: torch.nn.Module, optimizer: Optimizer, private: Sequence[torch.Tensor] = ()
) -> list[Aliases]:
    """Those that are in no file, if they are worth one. transformers maps those that it need not convert."""
    groups: dict[int, Aliases] = {}
    mapped, skipped = optimizer.mapped_files(), set(map(id, private))
    for tensor in itertools.chain(model.parameters(), model.buffers()):
        if is_dense(tensor) and tensor.is_cpu and id(tensor) not in skipped:
            storage = tensor.untyped_storage()
            is_mapped = any(storage.data_ptr() in span for span in mapped)
            if storage.nbytes() >= MIN_TENSOR_BYTES and not is_mapped:
                groups.setdefault(storage.data_ptr(), []).append(tensor)
    total = sum(len(_bytes_of(group)) for group in groups.values())
    return list(groups.values()) if total >= MIN_MODEL_BYTES else []


def _bytes_of(group: Aliases) -> torch.Tensor:
    return torch.empty(0, dtype=torch.uint8).set_(group[0].untyped_storage())


class MappedCopy:
    """The same weights in a file of `folder`, which is written unless it is there already."""

    def __init__(self, groups: Sequence[Aliases], folder: Path) -> None:
        sizes = [len(_bytes_of(group)) for group in groups]
        offsets = [0, *itertools.accumulate(size + -size % _ALIGNMENT for size in sizes)]
        file = folder / f"{hashlib.sha256(repr(sizes).encode()).hexdigest()[:16]}.weights"
        folder.mkdir(0o700, exist_ok=True)
        with (folder / "lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not file.exists():
                _write(groups, offsets, file)
        with file.open("rb") as source:
            mapped = mmap.mmap(source.fileno(), 0, access=mmap.ACCESS_COPY)
        self._equal: list[tuple[Aliases, torch.Tensor]] = []
        for group, offset, size in zip(groups, offsets, sizes, strict=False):
            theirs = torch.frombuffer(mapped, dtype=torch.uint8, count=size, offset=offset)
            if torch.equal(theirs, _bytes_of(group)):
                self._equal.append((group, theirs))
        self.nbytes = sum(len(theirs) for _, theirs in self._equal)
        self.differing = len(groups) - len(self._equal)  # These stay private, as the file has other values.

    @torch.inference_mode(False)  # Explanations must differentiate through the weights.
    def adopt(self) -> None:
        """Make the model use the file. It must not be running."""
        for group, theirs in self._equal:
            for tensor in group:
                place = tensor.storage_offset(), tensor.shape, tensor.stride()
                tensor.data = torch.empty(0, dtype=tensor.dtype).set_(theirs.untyped_storage(), *place)


def _write(groups: Sequence[Aliases], offsets: Sequence[int], file: Path) -> None:
    if shutil.disk_usage(file.parent).free < 2 * offsets[-1]:  # Archives are unpacked there too.
        raise OSError(f"the disk of {file.parent} has too little room for a copy")
    partial = file.with_suffix(".partial")
    try:
        with partial.open("wb") as target:
            for group, offset in zip(groups, offsets, strict=False):
                target.seek(offset)
                target.write(_bytes_of(group).numpy().data)
        partial.rename(file)
    finally:
        partial.unlink(missing_ok=True)
