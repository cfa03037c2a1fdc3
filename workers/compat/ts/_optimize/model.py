"""One model behind its fast paths: choose them on the first input, keep checking, and fall back."""

import math
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from ts._optimize import precision
from ts._optimize.checks import Differs, Judge, all_finite, copied, is_plain_data, map_tensors, noise
from ts._optimize.cuda import CudaRecorder
from ts._optimize.graphs import Graphs, Recorder
from ts._optimize.layout import adopt_channels_last
from ts._optimize.optimizer import MODEL_PATHS, Optimizer
from ts._optimize.schedule import Schedule

GRAPHS = "CUDA graphs"
MIN_SPEED_UP = 1.1  # For which a CPU gives up any digits.
TIMING_ROUNDS = 3

Inputs = tuple[tuple[Any, ...], dict[str, Any]]
Function = Callable[[Inputs], Any]


class FastModel:
    """Calling it gives what `step(model, ...)` gives, within the tolerance of what is in use.

    The paths are layers: graphs replay the lower precision, if there is one, or else the plain model.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        model: Any,
        step: Callable[..., Any],
        *,
        vectors: bool = False,
        channels_last: bool = True,
        graphs: bool = True,
        recorder: Recorder | None = None,
    ) -> None:
        self._optimizer = optimizer
        self._model = model
        self._step = step
        self._vectors = vectors
        self._channels_last = channels_last and optimizer.device != "mps"
        self._recorder = recorder
        self._may_record = graphs and (optimizer.on_cuda or recorder is not None)
        self._settled = optimizer.level == "off" or not isinstance(model, torch.nn.Module)
        self._plain: Function = partial(self._run, model)
        self._eager: Function = self._plain
        self._precision: precision.Precision | None = None
        self._graphs: Graphs | None = None
        self._judge, self._schedule = Judge(), Schedule()
        self._tolerance = 0.0

    @property
    def wants_few_shapes(self) -> bool:
        return self._graphs is not None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.is_grad_enabled():
            with torch.inference_mode():
                return self(*args, **kwargs)
        inputs = args, kwargs
        if self._optimizer.device != "cpu":
            inputs = map_tensors(self._optimizer.to_device, inputs)
        if not self._settled:
            return self._settle(inputs)
        if (self._graphs is None and self._precision is None) or not is_plain_data(inputs):
            return self._plain(inputs)
        return self._run_checked(inputs)

    def _run(self, model: Any, inputs: Inputs) -> Any:
        return self._step(model, *inputs[0], **inputs[1])

    def _run_checked(self, inputs: Inputs) -> Any:
        fast = self._eager if self._graphs is None else self._graphs
        try:
            # A lower precision copies its inputs anyway.
            output = fast(inputs if self._precision else copied(inputs))
            finite = self._precision is None or all_finite(output)
            if self._schedule.due() or not finite:
                # A client's own NaN gives the same NaN both ways, and so passes.
                self._judge.compare(output, self._plain(copied(inputs)), self._tolerance)
        except Exception as error:
            cause = error.with_traceback(None)  # Its frames hold tensors, and memory may be what ran out.
        else:
            if self._graphs:
                self._optimizer.use(GRAPHS)
            return output
        expected = self._plain(copied(inputs))  # If this raises too, the input is to blame.
        self._fall_back(cause, inputs, expected)
        return expected

    def _fall_back(self, cause: Exception, inputs: Inputs, expected: Any) -> None:
        """Drop the layer that is to blame."""
        if self._graphs is not None:
            self._graphs.clear()
            self._graphs = None
            if self._precision is None or self._is_right_without_graphs(inputs, expected):
                self._may_record = False
                self._optimizer.drop(GRAPHS, _reason(cause))
                return
        assert self._precision is not None
        self._optimizer.drop(self._precision.name, _reason(cause))
        self._precision, self._eager, self._tolerance = None, self._plain, noise(self._model)
        self._start_recording()

    def _is_right_without_graphs(self, inputs: Inputs, expected: Any) -> bool:
        try:
            self._judge.compare(self._eager(inputs), expected, self._tolerance)
        except Exception:
            return False
        return True

    def _settle(self, inputs: Inputs) -> Any:
        """The first input that the model accepts gets the plain answer, and decides what later ones get."""
        state = _state(self._model)
        expected = self._plain(copied(inputs))
        self._settled = True
        if not (is_plain_data(inputs) and is_plain_data(expected)):
            self._optimizer.drop(MODEL_PATHS, "it takes or returns objects other than tensors and constants")
        elif _state(self._model) != state:
            self._optimizer.drop(MODEL_PATHS, "it changes its buffers as it runs, so no call can be repeated")
        else:
            if self._channels_last:
                adopt_channels_last(self._optimizer, self._model, lambda: self._plain(copied(inputs)))
            self._tolerance = noise(self._model)
            if self._optimizer.level == "fast":
                self._choose_precision(inputs, expected)
            self._start_recording()
        return expected

    def _choose_precision(self, inputs: Inputs, expected: Any) -> None:
        """A GPU takes the first that is right. A CPU takes the quickest, if that beats the plain model."""
        device = self._optimizer.device
        best = 0.0
        for each in precision.candidates(device, vectors=self._vectors):
            try:
                smaller = each.make(self._model, lambda model: self._run(model, copied(inputs)))
                function = partial(each.run, partial(self._run, smaller))
                self._judge.compare(function(inputs), expected, each.tolerance)
                gain = _speed_up(function, self._plain, inputs) if device == "cpu" else math.inf
            except Exception as error:
                self._optimizer.drop(each.name, _reason(error))
                continue
            if self._precision is not None and gain < best:
                self._optimizer.drop(each.name, f"{self._precision.name} is quicker")
                continue
            if gain < MIN_SPEED_UP:
                self._optimizer.drop(each.name, f"it ran at only {gain:.2f} times the speed of float32")
                continue
            if self._precision is not None:
                self._optimizer.drop(self._precision.name, f"{each.name} is quicker")
            self._precision, self._eager, self._tolerance, best = each, function, each.tolerance, gain
            self._optimizer.use(each.name)
            if device != "cpu":
                return

    def _start_recording(self) -> None:
        if self._may_record:
            self._recorder = self._recorder or CudaRecorder(self._optimizer.device)
            self._graphs = Graphs(self._recorder, self._eager, self._judge, self._tolerance)


def _reason(error: Exception) -> str | Exception:
    return str(error) if type(error) in (Differs, ValueError) and str(error) else error


def _state(model: torch.nn.Module) -> list[tuple[int, int]]:
    return [(each.data_ptr(), 0 if each.is_inference() else each._version) for each in model.buffers()]


def _speed_up(function: Function, plain: Function, inputs: Inputs) -> float:
    """By each one's best round, in this thread's CPU time, since other loads may be running."""

    def seconds(timed: Function) -> float:
        own = copied(inputs)
        started = time.thread_time()
        timed(own)
        return max(time.thread_time() - started, 1e-9)

    before, after = zip(*((seconds(plain), seconds(function)) for _ in range(TIMING_ROUNDS)), strict=True)
    return float(min(before) / min(after))
