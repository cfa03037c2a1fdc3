"""Replay a model's kernels from graphs, one for each shape, in bounded memory."""

import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch.utils import _pytree as pytree

from ts._optimize import shapes
from ts._optimize.checks import copied, map_tensors, tensors_in
from ts._optimize.cuda import CudaRecorder, Recording
from ts._optimize.operations import Operations
from ts._optimize.optimizer import Unsafe

MAX_GRAPHS = 128
MAX_REMEMBERED_SHAPES = 4096
# A recording takes as long as several plain calls. Texts have so many lengths that most clients would wait
# for one, so beyond the first few graphs, recordings are spread out.
PROMPT_GRAPHS, CALLS_A_RECORDING = 16, 16


@dataclass
class _Graph:
    inputs: list[torch.Tensor]
    recording: Recording
    # A graph holds only addresses. This keeps the memory at them, even if a cache lets go of its tensor.
    memory: list[torch.UntypedStorage]
    checked: set[bool] = field(default_factory=set)  # True once checked padded, False once unpadded.
    proven: bool = False  # Whether it has been checked on inputs other than those it was recorded with.


@dataclass(eq=False)
class Graphs:
    """Graphs of `function`. They are right only while the model is unchanged, which the caller checks.

    `compare(found, expected)` raises if the two differ. With `pads`, the first dimension is a batch of
    independent rows, and is padded to a few sizes. `own_code` says that not all the code is a library's.
    """

    recorder: CudaRecorder
    function: Callable[[Any], Any]
    compare: Callable[[Any, Any], None]
    pads: bool
    own_code: bool

    def __post_init__(self) -> None:
        self._graphs: dict[Hashable, _Graph] = {}
        self._seen: set[Hashable] = set()
        self._calls = self._recordings = self._recorded_at = 0
        self._too_large = math.inf  # Inputs of this many bytes run without a graph.

    def find(self, inputs: Any) -> Callable[[], Any] | None:
        """The function that replays a graph for these inputs. A shape is recorded when it comes again."""
        self._calls += 1
        leaves, layout = pytree.tree_flatten(inputs)
        tensors = [each for each in leaves if isinstance(each, torch.Tensor)]
        counts = {len(each) if each.dim() else 0 for each in tensors}
        rows = counts.pop() if self.pads and len(counts) == 1 else 0
        padded = rows and shapes.bucket(rows)
        autocast = torch.is_autocast_enabled("cuda") and torch.get_autocast_dtype("cuda")
        key = (str(layout), autocast, *(_signature(each, padded) for each in leaves))
        size = _bytes(tensors) * padded // rows if rows else _bytes(tensors)
        if key in self._graphs or self._should_record(key, size):
            return partial(self._run, key, inputs, tensors, rows, padded)
        return None

    def clear(self) -> None:
        self._graphs.clear()
        self.recorder.release()

    def _should_record(self, key: Hashable, size: int) -> bool:
        if key not in self._seen:
            if len(self._seen) >= MAX_REMEMBERED_SHAPES:
                self._seen.clear()
            self._seen.add(key)
            return False
        is_due = self._recordings < PROMPT_GRAPHS or self._calls - self._recorded_at >= CALLS_A_RECORDING
        return is_due and len(self._graphs) < MAX_GRAPHS and size < self._too_large

    def _run(self, key: Hashable, inputs: Any, tensors: list[torch.Tensor], rows: int, padded: int) -> Any:
        if (graph := self._graphs.get(key)) is None:
            self._recordings, self._recorded_at = self._recordings + 1, self._calls
            graph = self._graphs[key] = self._record(inputs, padded)
        # A graph that ignores its inputs is still right for those that it was recorded with.
        proves = not graph.proven and not all(map(_holds, graph.inputs, tensors))
        output = _replay(graph, tensors, rows, padded)
        if proves or (rows < padded) not in graph.checked:
            self.compare(output, self.function(copied(inputs)))
            graph.checked.add(rows < padded)
            graph.proven |= proves
            del graph  # Its memory can be released only once nothing refers to it.
            self._keep_to_budget()
        return output

    def _record(self, inputs: Any, padded: int) -> _Graph:
        calls: list[Operations] = []

        def call() -> Any:
            # Libraries read values on the host to choose a kernel, but not while they are being recorded.
            calls.append(Operations(fixed, refuse=self.own_code))
            own = map_tensors(lambda each: each, fixed)  # The function may change its dicts and lists.
            with calls[-1]:
                return self.function(own)

        with torch.inference_mode():
            fixed = map_tensors(lambda each: _grown(each, padded), inputs)
            recording = self.recorder.record(call)
        if calls[-1].obstacle:
            raise Unsafe(calls[-1].obstacle)
        return _Graph(tensors_in(fixed), recording, list(calls[-1].read.values()))

    def _keep_to_budget(self) -> None:
        """Shared memory is freed only as a whole. The largest shape gains least, so it does not come back."""
        graphs = self._graphs.values()
        if sum(each.recording.size + _bytes(each.inputs) for each in graphs) > self.recorder.budget:
            self._too_large = max(_bytes(each.inputs) for each in graphs)
            self.clear()


def _signature(leaf: Any, padded: int) -> Hashable:
    if isinstance(leaf, torch.Tensor):
        return (padded, *leaf.shape[1:]) if padded else tuple(leaf.shape), leaf.dtype
    return repr(leaf)


def _holds(fixed: torch.Tensor, tensor: torch.Tensor) -> bool:
    return torch.equal(fixed[: len(tensor)] if tensor.dim() else fixed, tensor)


def _grown(tensor: torch.Tensor, padded: int) -> torch.Tensor:
    if not padded:
        return tensor.clone()
    grown = tensor.new_empty(padded, *tensor.shape[1:])
    _fill(grown, tensor)
    return grown


def _fill(fixed: torch.Tensor, tensor: torch.Tensor) -> None:
    """Every row is written, so nothing of an earlier client's input is left."""
    fixed[: len(tensor)] = tensor
    fixed[len(tensor) :] = tensor[:1]


def _replay(graph: _Graph, tensors: list[torch.Tensor], rows: int, padded: int) -> Any:
    with torch.inference_mode():
        for fixed, tensor in zip(graph.inputs, tensors, strict=True):
            if rows < padded:
                _fill(fixed, tensor)
            else:
                fixed.copy_(tensor)
        graph.recording.replay()
    return map_tensors(lambda each: (each[:rows] if rows < padded else each).clone(), graph.recording.output)


def _bytes(tensors: list[torch.Tensor]) -> int:
    return sum(each.nbytes for each in tensors)
