"""The calls that record a CUDA graph. `graphs.py` decides when, and needs no GPU itself."""

import contextlib
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

MAX_GRAPH_BYTES = 3 * 2**29  # For all of one model's graphs, and never more than an eighth of the card.
WARM_UP_CALLS = 2


class Recording(NamedTuple):
    replay: Callable[[], None]  # Reads the tensors that were recorded with, and writes `output` again.
    output: Any
    size: int  # The bytes that it added.


class CudaRecorder:
    """Its graphs share their working memory, so an output lasts only until any of them is replayed."""

    def __init__(self, device: str) -> None:
        self._device = torch.device(device)
        self._stream = torch.cuda.Stream(self._device)  # type: ignore[no-untyped-call]
        self._pool = torch.cuda.graph_pool_handle()
        self.budget = min(MAX_GRAPH_BYTES, torch.cuda.get_device_properties(self._device).total_memory // 8)

    def record(self, function: Callable[[], Any]) -> Recording:
        """It calls the function several times, and records the last."""
        graph = torch.cuda.CUDAGraph()
        torch.cuda.synchronize(self._device)
        # Not `torch.cuda.graph`, which stays on the side stream after a failure, and frees all pinned memory.
        with torch.cuda.device(self._device), torch.cuda.stream(self._stream):
            for _ in range(WARM_UP_CALLS):  # Libraries set themselves up for each stream and shape.
                function()
            torch.cuda.synchronize()
            torch.cuda.empty_cache()
            before = torch.cuda.memory_reserved()
            output = self._capture(graph, function)
            return Recording(graph.replay, output, torch.cuda.memory_reserved() - before)

    def release(self) -> None:
        """Call it once every recording has been dropped. A pool cannot be used after its last graph."""
        self._pool = torch.cuda.graph_pool_handle()
        torch.cuda.empty_cache()

    def _capture(self, graph: torch.cuda.CUDAGraph, function: Callable[[], Any]) -> Any:
        # Other threads go on pinning memory for the next batch.
        graph.capture_begin(pool=self._pool, capture_error_mode="thread_local")
        try:
            with refusing_to_wait():
                return function()
        finally:
            with warnings.catch_warnings(action="ignore"):  # A failed capture leaves an empty graph.
                graph.capture_end()


@contextlib.contextmanager
def refusing_to_wait() -> Iterator[None]:
    """Code that waits for the GPU spoils a capture, after which an older torch can abort the process.

    In torch's debug mode the wait raises before CUDA hears of it, so the capture still ends in order.
    """
    usual = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # The debug mode warns that it is a prototype.
        try:
            torch.cuda.set_sync_debug_mode("error")
            yield
        finally:
            torch.cuda.set_sync_debug_mode(usual)
