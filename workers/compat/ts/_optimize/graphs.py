"""Replay a model's kernels from graphs, one for each bucket of shapes, in bounded memory."""

import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch
from torch.utils import _pytree as pytree

from ts._optimize import shapes
from ts._optimize.checks import Judge, copied, map_tensors
from ts._optimize.cuda import Recording

MAX_GRAPHS = 128
MAX_REMEMBERED_SHAPES = 4096


class Recorder(Protocol):
    budget: int  # In bytes.

    def record(self, function: Callable[[], Any]) -> Recording: ...

    def release(self) -> None: ...


@dataclass
class _Graph:
    inputs: list[torch.Tensor]
    recording: Recording
    checked: set[bool] = field(default_factory=set)  # Whether with padding, without, or both.
    proven: bool = False  # Whether it has been checked on inputs other than those it was recorded with.

    @property
    def input_bytes(self) -> int:
        return _bytes(self.inputs)


class Graphs:
    """Gives what `function(inputs)` gives, or raises. A shape gets its graph when it comes again."""

    def __init__(
        self, recorder: Recorder, function: Callable[[Any], Any], judge: Judge, tolerance: float
    ) -> None:
        self._recorder = recorder
        self._function = function
        self._judge = judge
        self._tolerance = tolerance
        self._graphs: dict[Hashable, _Graph] = {}
        self._seen: set[Hashable] = set()
        self._pads = True  # Until the first dimension proves not to be a batch of independent rows.
        self._too_large = math.inf  # Inputs of this many bytes run without a graph.

    def __len__(self) -> int:
        return len(self._graphs)

    def __call__(self, inputs: Any) -> Any:
        leaves, layout = pytree.tree_flatten(inputs)
        tensors = [each for each in leaves if isinstance(each, torch.Tensor)]
        counts = {len(each) if each.dim() else 0 for each in tensors}
        rows = counts.pop() if self._pads and len(counts) == 1 else 0
        padded = rows and shapes.bucket(rows)
        key = (str(layout), *(_signature(each, padded) for each in leaves))
        try:
            graph = self._graphs.get(key) or self._record(key, inputs, padded)
            if graph is None:
                return self._function(inputs)
            # A graph that ignores its inputs is still right for those that it was recorded with.
            proves = not graph.proven and not all(map(_holds, graph.inputs, tensors))
            output = _replay(graph, tensors, rows, padded)
            if proves or (rows < padded) not in graph.checked:
                self._judge.compare(output, self._function(copied(inputs)), self._tolerance)
                graph.checked.add(rows < padded)
                graph.proven |= proves
            return output
        except Exception:
            if rows == padded:
                raise
        output = self._function(inputs)  # If this raises too, the padding was not to blame.
        self._pads = False
        self.clear()
        return output

    def clear(self) -> None:
        self._graphs.clear()
        self._recorder.release()

    def _record(self, key: Hashable, inputs: Any, padded: int) -> _Graph | None:
        if key not in self._seen:
            if len(self._seen) >= MAX_REMEMBERED_SHAPES:
                self._seen.clear()
            self._seen.add(key)
            return None
        if len(self._graphs) >= MAX_GRAPHS:
            return None
        with torch.inference_mode():
            fixed = map_tensors(lambda each: _grown(each, padded), inputs)
            tensors = [each for each in pytree.tree_leaves(fixed) if isinstance(each, torch.Tensor)]
            if _bytes(tensors) >= self._too_large:
                return None
            # The function may change the dicts and lists that it is given, so each call gets its own.
            self._graphs[key] = _Graph(
                tensors, self._recorder.record(lambda: self._function(map_tensors(lambda each: each, fixed)))
            )
        if (
            sum(each.recording.size + each.input_bytes for each in self._graphs.values())
            > self._recorder.budget
        ):
            # Shared memory is freed only as a whole. The largest shape gains least, so it is the one to go.
            self._too_large = max(each.input_bytes for each in self._graphs.values())
            self.clear()
        return self._graphs.get(key)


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
    # Floats unlike the input's show up a model that mixes its rows. Whole numbers may have to be valid ids.
    fixed[len(tensor) :] = 0.5 if tensor.is_floating_point() else tensor[:1]


def _replay(graph: _Graph, tensors: list[torch.Tensor], rows: int, padded: int) -> Any:
    with torch.inference_mode():
        for fixed, tensor in zip(graph.inputs, tensors, strict=True):
            if rows < padded:
                _fill(fixed, tensor)
            else:
                fixed.copy_(tensor)
        graph.recording.replay()

    def own_rows(tensor: torch.Tensor) -> torch.Tensor:
        return (tensor[:rows] if rows < padded and tensor.shape[:1] == (padded,) else tensor).clone()

    return map_tensors(own_rows, graph.recording.output)


def _bytes(tensors: list[torch.Tensor]) -> int:
    return sum(each.nbytes for each in tensors)
