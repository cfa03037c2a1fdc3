"""One model behind its fast paths: choose them on the first input, guard them on each call, and fall back."""

import math
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from ts._optimize import precision
from ts._optimize.checks import (
    MIN_SPEED_UP,
    Inputs,
    Judge,
    all_finite,
    copied,
    is_plain_data,
    map_tensors,
    noise,
    speed_up,
    tensors_in,
)
from ts._optimize.cuda import CudaRecorder
from ts._optimize.engines.compiled import OPENVINO, Compiled, Traits, why_not
from ts._optimize.graphs import Graphs
from ts._optimize.layout import ChannelsLast
from ts._optimize.operations import WRITES, Operations
from ts._optimize.optimizer import MODEL_PATHS, Optimizer, Unsafe
from ts._optimize.schedule import CHECK_EVERY, Schedule
from ts._optimize.state import ModelState
from ts._optimize.writes import WeightWrites

GRAPHS = "CUDA graphs"
TIMING_ROUNDS = 3
MAX_FRESH_STARTS = 3  # In a row. Each costs a client the time that it takes to choose the paths again.


def call(model: Any, /, *args: Any, **kwargs: Any) -> Any:
    return model(*args, **kwargs)


class FastModel:
    """Calling it gives what `step(model, ...)` gives, within the tolerance of what is in use.

    The paths are layers: graphs replay the copy in a lower precision, if there is one, or else the model.
    On a CPU, a compiled engine comes before them. All are thrown away as soon as the model's state changes.
    `step` itself must depend on nothing that does, and must use the model that it is given, which may be the
    copy. It travels to the converter, so it should hold nothing that it does not need.

    `batched` says that the first dimension of the inputs and outputs is a batch, and `splits` that at least
    each row may be run alone. `private` says that no handler of the user's can reach the model. Without
    `graphs`, the model's work depends on more than the shapes of its inputs.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        model: Any,
        step: Callable[..., Any] = call,
        *,
        batched: bool = False,
        splits: bool = False,
        private: bool = False,
        vectors: bool = False,
        channels_last: bool = True,
        graphs: bool = True,
        recorder: CudaRecorder | None = None,
    ) -> None:
        optimizer.prepare_device()
        self._optimizer = optimizer
        self._model = model
        self._step = step
        self._batched = batched
        self._traits = Traits(private, vectors, splits or batched)
        self._layout = ChannelsLast(optimizer, model)
        self._wants_layout = channels_last and optimizer.device != "mps"
        self._recorder = recorder
        self._may_record = graphs and (optimizer.on_cuda or recorder is not None)
        self._may_convert = graphs and optimizer.can_convert(OPENVINO, "openvino")
        self._settled = optimizer.level == "off" or not isinstance(model, torch.nn.Module)
        self._state: ModelState | None = None  # The model as it was when the copy and graphs were made.
        self._writes = WeightWrites(())  # To the weights that an engine has copied.
        self._compiled: Compiled | None = None
        self._copy: precision.Copy | None = None
        self._graphs: Graphs | None = None
        self._judge, self._schedule = Judge(), Schedule()
        self._fresh_starts = 0
        self._has_run = True  # Whether the model's Python has run since its state was last checked.

    @property
    def wants_few_shapes(self) -> bool:
        return self._graphs is not None

    @property
    def noise(self) -> float:
        """How far two right ways of running it may differ."""
        return noise(self._model)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.is_grad_enabled():
            with torch.inference_mode():
                return self(*args, **kwargs)
        inputs = self._on_device((args, kwargs))
        if change := self._change():
            self._start_afresh(change)
        if not self._settled:
            return self._settle(inputs)
        if self._compiled is not None and (output := self._run_compiled(self._compiled, inputs)) is not None:
            return output
        if self._state is None or not is_plain_data(inputs):
            return self._plain(inputs)
        return self._run_fast(inputs)

    def plainly(self, *args: Any, **kwargs: Any) -> Any:
        """The model's own answer, by no fast path."""
        with torch.inference_mode():
            return self._plain(self._on_device((args, kwargs)))

    def _on_device(self, inputs: Inputs) -> Inputs:
        return inputs if self._optimizer.device == "cpu" else map_tensors(self._optimizer.to_device, inputs)

    def _run(self, model: Any, inputs: Inputs) -> Any:
        self._has_run |= model is self._model
        return self._step(model, *inputs[0], **inputs[1])

    def _plain(self, inputs: Inputs) -> Any:
        try:
            return self._layout.run(partial(self._run, self._model, inputs))
        finally:
            self._writes.forgive()
            if self._copy is not None:
                self._copy.writes.forgive()

    # Each call.

    def _change(self) -> str:
        if self._state is None or (self._traits.private and not (self._has_run or self._state.has_own_code)):
            return ""  # A library's model that we alone hold can change only when it runs.
        self._has_run = False
        if change := self._state.change():
            return change
        return "a weight" if self._writes.happened() or (self._copy and self._copy.writes.happened()) else ""

    def _run_compiled(self, compiled: Compiled, inputs: Inputs) -> Any:
        output = compiled(inputs, self._plain)
        if compiled.has_moved_weights:  # That is no change, and the model has been checked on this call.
            compiled.has_moved_weights = False
            self._state = ModelState(self._model)
        if compiled.is_over:
            self._compiled, self._writes = None, WeightWrites(())
            self._forget_unguarded()
        return output

    def _run_fast(self, inputs: Inputs) -> Any:
        replay = self._graphs and self._graphs.find(inputs)
        if not (replay or self._copy):
            return self._plain(inputs)
        try:
            output = replay() if replay else self._copy and self._copy(inputs)
            if self._schedule.due() or (self._copy and not all_finite(output)):
                # A client's own NaN gives the same NaN both ways, and so passes.
                self._compare(output, self._plain(copied(inputs)))
        except precision.Changed as change:
            self._start_afresh(str(change))
            return self._plain(inputs)
        except Exception as error:
            cause = error.with_traceback(None)  # Its frames hold tensors, and memory may be what ran out.
        else:
            if replay:
                self._optimizer.use(GRAPHS)
            return output
        expected = self._plain(copied(inputs))  # If this raises too, the input is to blame.
        if replay and self._is_right_without_graphs(inputs, expected):
            self._may_record = False
            self._optimizer.drop(GRAPHS, cause)
        elif self._copy is not None:
            self._optimizer.drop(self._copy.name, cause)
            self._copy = None
        self._layer_graphs()
        return expected

    def _compare(self, found: Any, expected: Any) -> None:
        self._judge.compare(found, expected, self._copy.tolerance if self._copy else self.noise)

    def _is_right_without_graphs(self, inputs: Inputs, expected: Any) -> bool:
        try:
            if self._copy is not None:
                self._compare(self._copy(inputs), expected)
        except Exception:
            return False
        return True

    def _start_afresh(self, change: str) -> None:
        """Throw away what was made from the model. It is made again, unless this keeps happening."""
        reason = f"{change} changes between calls"
        for path in (self._copy and self._copy.name), (self._graphs and GRAPHS):
            if path:
                self._optimizer.leave_out(path, reason)
        if self._compiled is not None:
            self._compiled.close(reason)
        self._state = self._copy = self._compiled = None
        self._writes = WeightWrites(())
        self._layer_graphs()
        self._fresh_starts = 1 if self._schedule.calls >= CHECK_EVERY else self._fresh_starts + 1
        self._schedule = Schedule()
        self._settled = self._fresh_starts > MAX_FRESH_STARTS
        if self._settled:
            self._optimizer.drop(MODEL_PATHS, reason)

    # Choosing the paths.

    def _settle(self, inputs: Inputs) -> Any:
        """The first input that the model accepts gets the plain answer, and decides what later ones get."""
        if self._may_convert and (reason := why_not(self._optimizer, self._model, inputs)):
            self._may_convert = False
            self._optimizer.leave_out(OPENVINO, reason)
        if not (
            self._wants_layout or self._may_record or self._may_convert or self._optimizer.level == "fast"
        ):
            self._settled = True
            return self._plain(inputs)
        try:
            state = ModelState(self._model)
        except Unsafe as obstacle:
            self._settled = True
            self._optimizer.drop(MODEL_PATHS, obstacle)
            return self._plain(inputs)
        sample = copied(inputs)
        with Operations(inputs) as operations:
            expected = self._plain(inputs)
        self._settled = True
        if not (is_plain_data(sample) and is_plain_data(expected)):
            self._optimizer.drop(MODEL_PATHS, "it takes or returns objects other than tensors and constants")
        elif change := state.change():  # It may only have filled a cache, which the next call will show.
            self._start_afresh(change)
        elif operations.writes:
            self._optimizer.drop(MODEL_PATHS, WRITES)
        else:  # The call left no trace, so it can be repeated.
            self._choose_paths(sample, expected)
        return expected

    def _choose_paths(self, sample: Inputs, expected: Any) -> None:
        if self._wants_layout:
            self._wants_layout = False
            self._layout.adopt(lambda: self._run(self._model, copied(sample)))
        self._state = state = ModelState(self._model)
        # An engine gains most on a lone, short input, and a lower precision least. Both are timed on one too.
        has_rows = self._may_convert and self._batched and len(tensors_in(sample)[0]) > 1
        samples = [sample, map_tensors(lambda each: each[:1], sample)] if has_rows else [sample]
        gains = self._choose_precision(state, samples, expected) if self._optimizer.level == "fast" else None
        if self._may_convert:
            self._convert(state, samples, expected, gains or [1])
        if self._optimizer.level == "fast" or self._compiled:
            self._state = ModelState(self._model)  # Python leaves a note on each class that it copies.
        if self._may_record and state.doubt:
            self._may_record = False
            self._optimizer.drop(GRAPHS, f"{state.doubt}, and a graph would not follow that")
        self._layer_graphs()

    def _convert(self, state: ModelState, samples: list[Inputs], expected: Any, to_beat: list[float]) -> None:
        if doubt := state.doubt or (state.patched and f"its code has replaced {state.patched}"):
            self._optimizer.drop(OPENVINO, f"{doubt}, and an engine would not follow that")
            return
        if not self._traits.private:
            self._writes = WeightWrites(state.tensors)
        self._compiled = Compiled(
            self._optimizer, self._model, self._step, samples, expected, self._traits, to_beat
        )

    def _choose_precision(self, state: ModelState, samples: list[Inputs], expected: Any) -> list[float]:
        """A GPU takes the first that is right. A CPU takes the quickest, if that beats the plain model.

        Returns its gain on each sample. The first sample decides.
        """
        device, (sample, *others) = self._optimizer.device, samples
        # Code that is in doubt may load weights in a thread of its own.
        watch = not self._traits.private or bool(state.doubt)
        gains: dict[precision.Copy, list[float]] = {}
        for each in precision.candidates(device, vectors=self._traits.vectors):
            try:
                copy = precision.Copy(each, self._model, state, self._run, sample, watch_weights=watch)
                self._judge.compare(copy(sample), expected, each.tolerance)
                if (gain := self._gain(state, copy, sample) if device == "cpu" else math.inf) < MIN_SPEED_UP:
                    raise Unsafe(f"it ran at only {gain:.2f} times the speed of float32")
                gains[copy] = [gain, *(self._gain(state, copy, other) for other in others)]
            except Exception as error:
                self._optimizer.drop(each.name, error)
            if gains and device != "cpu":
                break
        if not gains:
            return []
        self._copy, *slower = sorted(gains, key=gains.__getitem__, reverse=True)
        self._copy.writes.forgive()
        if device == "cpu":
            self._optimizer.gains[self._copy.name] = gains[self._copy][0]
        self._optimizer.use(self._copy.name)
        for copy in slower:
            self._optimizer.drop(copy.name, f"{self._copy.name} is quicker")
        return gains[self._copy]

    def _gain(self, state: ModelState, copy: precision.Copy, sample: Inputs) -> float:
        def guarded() -> None:
            if not self._traits.private or state.has_own_code:
                state.change(), copy.writes.happened()
            copy(sample)

        # This thread's CPU time, since other loads may be running.
        return speed_up(guarded, partial(self._plain, copied(sample)), time.thread_time, TIMING_ROUNDS)

    def _layer_graphs(self) -> None:
        """Put new graphs over what is in use now."""
        if self._graphs is not None:
            self._graphs.clear()
        self._graphs = None
        if self._state is not None and self._may_record:
            self._recorder = self._recorder or CudaRecorder(self._optimizer.device)
            function, own_code = self._copy or partial(self._run, self._model), self._state.has_own_code
            pads = self._batched and not own_code  # Only a library's model is known to keep its rows apart.
            self._graphs = Graphs(self._recorder, function, self._compare, pads=pads, own_code=own_code)
        self._forget_unguarded()

    def _forget_unguarded(self) -> None:
        """With nothing in use, there is nothing to guard."""
        if not (self._copy or self._graphs or self._compiled):
            self._state = None
