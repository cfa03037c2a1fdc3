"""Runs a handler's three steps side by side, on slices of a batch."""

import copy
import sys
import threading
import time
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from queue import SimpleQueue
from typing import Any

HANDLER_METHODS = ["preprocess", "inference", "postprocess"]


@dataclass
class _Batch:
    steps: list[Callable[[Any], Any]]
    unreported: int  # Every slice reports exactly once, even when it is skipped.
    reports: SimpleQueue[tuple[int, Any]] = field(default_factory=SimpleQueue)
    error: BaseException | None = None

    def next_report(self) -> tuple[int, Any]:
        report = self.reports.get()
        self.unreported -= 1
        return report


class _Pipeline:
    """The threads. While idle they hold nothing of the handler, so it can be collected."""

    def __init__(self, parallelism: Mapping[str, int]) -> None:
        self.current = threading.local()
        self._counts = [parallelism[name] for name in HANDLER_METHODS]
        self._queues: list[SimpleQueue[tuple[_Batch, int, Any] | None]] = [
            SimpleQueue() for _ in self._counts
        ]
        torch = sys.modules.get("torch")
        self._torch_threads = torch.get_num_threads() if torch else None
        for step, name in enumerate(HANDLER_METHODS):
            for _ in range(self._counts[step]):
                threading.Thread(target=self._serve, args=[step], name=f"micro-{name}", daemon=True).start()

    def submit(self, batch: _Batch, index: int, rows: Any) -> None:
        self._queues[0].put((batch, index, rows))

    def stop(self) -> None:
        for queue, count in zip(self._queues, self._counts, strict=True):
            for _ in range(count):
                queue.put(None)

    def _serve(self, step: int) -> None:
        if self._torch_threads is not None:
            # The worker's share of the CPU is set per thread, and holds only once it has been read.
            torch = sys.modules["torch"]
            torch.get_num_threads()
            torch.set_num_threads(self._torch_threads)
        while (work := self._queues[step].get()) is not None:
            self._advance(step, *work)
            del work

    def _advance(self, step: int, batch: _Batch, index: int, value: Any) -> None:
        if batch.error is None:
            self.current.index = index
            try:
                value = batch.steps[step](value)
            except BaseException as error:  # Raised again in the thread that waits for the batch.
                batch.error = batch.error or error
        if batch.error is None and step + 1 < len(self._queues):
            self._queues[step + 1].put((batch, index, value))
        else:
            batch.reports.put((index, value))


class MicroBatching:
    """A replacement for a handler's `handle`: `self.handle = MicroBatching(self)`.

    Its threads start with the first batch, and end on `shutdown` or when the handler is collected.
    """

    def __init__(
        self, parent_handler: Any, micro_batch_size: int = 1, parallelism: Mapping[str, int] | None = None
    ) -> None:
        self.handler = parent_handler
        self.micro_batch_size = micro_batch_size
        self._parallelism = dict.fromkeys(HANDLER_METHODS, 1)
        self._pipeline: _Pipeline | None = None
        self._stop_pipeline: Callable[[], object] = lambda: None
        self._last: _Batch | None = None
        self.parallelism = parallelism or {}

    @property
    def parallelism(self) -> Mapping[str, int]:
        """Threads for each step. Steps that an assignment leaves out keep their number."""
        return dict(self._parallelism)

    @parallelism.setter
    def parallelism(self, parallelism: Mapping[str, int]) -> None:
        for step, threads in parallelism.items():
            if step not in HANDLER_METHODS or threads < 1:
                steps = ", ".join(HANDLER_METHODS)
                raise ValueError(f"parallelism gives {steps} 1 or more threads each, not {step}: {threads}")
        self._parallelism.update(parallelism)
        self.shutdown()

    def shutdown(self) -> None:
        self._stop_pipeline()
        self._pipeline = self._last = None

    def get_micro_batch_idx(self) -> int | None:
        """Inside a step, the position of its slice in the batch."""
        return getattr(self._pipeline.current, "index", None) if self._pipeline else None

    def __call__(self, data: Sequence[Any], context: Any) -> Any:
        started = time.perf_counter()
        self._finish_last()
        # Steps of a failed batch may outlive it. With a copy, they cannot reach the next batch's clients.
        self.handler.context = own = copy.copy(context)
        try:
            output = self._answer(data)
        except BaseException:
            own.cl_socket = None
            raise
        context.stopping_criteria = getattr(own, "stopping_criteria", None)
        if context.metrics is not None:
            context.metrics.add_time("HandlerTime", (time.perf_counter() - started) * 1000)
        return output

    def _answer(self, data: Sequence[Any]) -> Any:
        handler = self.handler
        if hasattr(handler, "_is_describe") and handler._is_describe():
            return [handler.describe_handle()]
        if hasattr(handler, "_is_explain") and handler._is_explain():
            return handler.explain_handle(handler.preprocess(data), data)
        return self.handle(data)

    def handle(self, data: Sequence[Any]) -> list[Any]:
        """The rows' results, in order. The first exception in any step is raised at once."""
        size = self.micro_batch_size
        if size < 1:
            raise ValueError(f"micro_batch_size must be 1 or more, not {size}")
        if self._pipeline is None:
            self._pipeline = _Pipeline(self._parallelism)
            self._stop_pipeline = weakref.finalize(self, self._pipeline.stop)
        starts = range(0, len(data), size)
        self._last = batch = _Batch([getattr(self.handler, name) for name in HANDLER_METHODS], len(starts))
        for index, start in enumerate(starts):
            self._pipeline.submit(batch, index, data[start : start + size])
        outputs: dict[int, Any] = {}
        while batch.unreported:
            index, output = batch.next_report()
            outputs[index] = output
            if batch.error is not None:
                raise batch.error
        return [row for index in sorted(outputs) for row in outputs[index]]

    def _finish_last(self) -> None:
        while self._last is not None and self._last.unreported:
            self._last.next_report()
        self._last = None
