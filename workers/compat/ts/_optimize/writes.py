"""Notice writes to the weights that a copy or an engine was made from."""

from collections.abc import Iterable

import torch

from ts._optimize.state import is_dense


class WeightWrites:
    """Notices the writes that a tensor's version does not count, such as `weight.data += delta`.

    It marks each tensor as copy-on-write. torch clears that mark on any write, and has nothing to copy.
    Memory that is not torch's alone, such as a mapped file or a NumPy array, takes no mark. It is summed on
    each call instead.
    """

    def __init__(self, tensors: Iterable[torch.Tensor]) -> None:
        dense = [each.detach() for each in tensors if is_dense(each) and each.numel()]
        self._marked = [each for each in dense if _mark(each)]
        self._summed = [each for each in dense if not is_marked(each)]
        self._sums = self._sum() if self._summed else None

    def happened(self) -> bool:
        if not all(map(is_marked, self._marked)):
            return True
        return self._sums is not None and not torch.equal(self._sum(), self._sums)

    def forgive(self) -> None:
        """Call it after running the model, since some kernels clear the mark when they only read."""
        for each in self._marked:
            if not is_marked(each):
                _mark(each)

    def _sum(self) -> torch.Tensor:
        """In one tensor, so that a GPU is waited for once."""
        return torch.cat(
            [_weighted_sum(each).to(self._summed[0].device) for each in self._summed]
        ).nan_to_num()


def is_marked(tensor: torch.Tensor) -> bool:
    return bool(torch._C._is_cow_tensor(tensor))  # type: ignore[attr-defined]


def _mark(tensor: torch.Tensor) -> bool:
    # Kernels for Apple's GPU can write without clearing the mark.
    if not ((tensor.is_cpu or tensor.is_cuda) and tensor.untyped_storage().resizable()):
        return False
    try:
        torch._lazy_clone(tensor)
    except RuntimeError:  # Not every device's allocator can do it.
        return False
    return True


def _weighted_sum(tensor: torch.Tensor) -> torch.Tensor:
    """One number for each row. The columns count differently, so that moving values changes it too."""
    rows = tensor.reshape(len(tensor) if tensor.dim() > 1 else 1, -1).float()
    return rows @ torch.linspace(1, 2, rows.shape[1], device=rows.device)
