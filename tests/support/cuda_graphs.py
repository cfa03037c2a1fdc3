"""CUDA's graphs, played on the CPU.

As in CUDA, a replay runs no Python: it repeats operations on addresses. A graph keeps only the memory that
was allocated while it was recorded, and any other that has been freed since reads as noise.
"""

import contextlib
from unittest import mock

import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from ts._optimize.checks import tensors_in
from ts._optimize.cuda import CudaRecorder

# Each reads a value on the host, so it waits for the GPU.
READS = {"_local_scalar_dense", "item", "is_nonzero", "nonzero", "equal", "masked_select"}


class Pointer:
    def __init__(self, tensor):
        self._memory, self._dtype = StorageWeakRef(tensor.untyped_storage()), tensor.dtype
        self._place = tensor.storage_offset(), tensor.shape, tensor.stride()

    def follow(self):
        if self._memory.expired():
            return torch.rand(self._place[1]).to(self._dtype)
        storage = torch.UntypedStorage._new_with_weak_ptr(self._memory.cdata)
        return torch.empty(0, dtype=self._dtype).set_(storage, *self._place)


class Graph(TorchDispatchMode):
    def __init__(self, card):
        super().__init__()
        self._card, self._steps = card, []

    def capture_begin(self, **_):
        self._card.capturing = True
        self.__enter__()

    def capture_end(self):
        self.__exit__(None, None, None)
        self._card.capturing = False

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if self._card.fault == "capture":
            raise RuntimeError("operation not permitted when stream is capturing")
        if (name := func.overloadpacket.__name__) in READS:
            raise RuntimeError(f"{name} cannot be recorded")
        inputs = args, kwargs or {}
        output = func(*args, **inputs[1])
        given = {each.untyped_storage()._cdata for each in tensors_in(inputs)}
        made = dict(enumerate(tensors_in(output)))
        made = {index: each for index, each in made.items() if each.untyped_storage()._cdata not in given}
        if func is torch.ops.aten.lift_fresh.default:
            raise RuntimeError("cannot copy from the host while capturing")
        if made or func._schema.is_mutable:
            self._steps.append((func, tree_map_only(torch.Tensor, Pointer, inputs), made))
            self._card.reserved += sum(each.nbytes for each in made.values())
        return output

    def replay(self):
        self._card.replays += 1
        for func, inputs, made in () if self._card.fault == "stale" else self._steps:
            args, kwargs = tree_map_only(Pointer, Pointer.follow, inputs)
            output = tensors_in(func(*args, **kwargs))
            for index, each in made.items():
                each.copy_(output[index])


class Card(CudaRecorder):
    """The real recorder, with the stand-in behind it. `fault` is "capture" or "stale"."""

    def __init__(self, budget=10**9, fault=None):
        self.fault, self.capturing = fault, False
        self.shapes, self.reserved, self.replays = [], 0, 0
        with self._as_cuda():
            super().__init__("cuda:0")
        self.budget = budget

    def record(self, function):
        with self._as_cuda():
            recording = super().record(function)
        self.shapes.append(tuple(tensors_in(recording.output)[0].shape))
        return recording

    def release(self):
        with self._as_cuda():
            super().release()
        self.reserved = 0

    def _as_cuda(self):
        idle = ["Stream", "graph_pool_handle", "synchronize", "empty_cache"]
        return mock.patch.multiple(
            torch.cuda,
            **dict.fromkeys([*idle, "get_sync_debug_mode", "set_sync_debug_mode"], lambda *_: None),
            **dict.fromkeys(["device", "stream"], contextlib.nullcontext),
            CUDAGraph=lambda: Graph(self),
            memory_reserved=lambda: self.reserved,
            is_current_stream_capturing=lambda: self.capturing,
            get_device_properties=lambda _: mock.Mock(total_memory=2**36),
        )
