"""A model on OpenVINO: have it converted, take over once that is done, and keep checking."""

import math
import statistics
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.utils import _pytree as pytree

from ts._optimize.checks import (
    FLOAT_NOISE,
    MIN_SPEED_UP,
    PLAIN_DATA,
    Inputs,
    Judge,
    copied,
    map_tensors,
    tensors_in,
)
from ts._optimize.engines.build import build
from ts._optimize.engines.cache import Entry
from ts._optimize.engines.conversion import Conversion
from ts._optimize.engines.int8 import Calibration
from ts._optimize.engines.quantized import INT8, Quantized
from ts._optimize.engines.runtime import Arrays, Engine, as_arrays, as_tensors, fits
from ts._optimize.engines.spare import SpareWeights
from ts._optimize.optimizer import COPIES_BASE, Optimizer, Unsafe
from ts._optimize.schedule import Schedule
from ts._optimize.state import is_dense

OPENVINO = "OpenVINO"
MIN_BYTES = 2**19  # Of the weights and an input together. With less, calling the engine costs what it saves.
MAX_GROWTH = 1.3  # Under `exact`, of the memory of a server that holds only this model.
SERVER_BYTES = 550 * 10**6  # What a server with torch takes.
LIBRARY_BYTES = 70 * 10**6  # What OpenVINO adds to that.
MAX_COPIED_BYTES = 2**27  # Under `exact`, the most that each of several workers may hold of shared weights.
_INPUT_TYPES = (torch.float32, torch.int64, torch.int32, torch.uint8, torch.bool)


class Traits(NamedTuple):
    private: bool  # No handler of the user's can reach the model.
    vectors: bool  # Its output is an embedding.
    splits: bool  # Each row of a call may be run without the others.


class _Loaded(NamedTuple):
    entry: Entry
    engine: Engine | None = None
    spare: SpareWeights | None = None
    reason: str = ""  # Why it has no engine.


class Compiled:
    """It stands for `step(model, ...)` only while the model is unchanged, which the caller checks.

    The first sample decides which calls it takes: those of the same structure, constants and types.
    `plain` runs the model itself, and `to_beat` has each sample's gain on the path that answers otherwise.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        model: Any,
        step: Callable[..., Any],
        samples: list[Inputs],
        expected: Any,
        traits: Traits,
        to_beat: list[float],
    ) -> None:
        self._optimizer, self._traits = optimizer, traits
        self._to_beat, self._first_to_beat = statistics.geometric_mean(to_beat), to_beat[0]
        self._signature = _signature(pytree.tree_flatten(samples[0]))
        self._outputs, self._output_layout = pytree.tree_flatten(map_tensors(lambda _: True, expected))
        self._subject = model, step, repr(self._signature), str(self._output_layout)
        self._judge, self._schedule = Judge(), Schedule()
        # Between the sizes of the samples. A copy in a lower precision may be the quicker above it.
        self._middle_size = statistics.geometric_mean(max(_size(tensors_in(each)), 1) for each in samples)
        self._most_size = math.inf
        self._loaded: _Loaded | None = None
        self._quantized: Quantized | None = None
        self.has_moved_weights = False  # To a file. The caller resets it.
        may_quantize = optimizer.level == "fast" and optimizer.can_convert(INT8, "nncf")
        self._calibration = Calibration() if may_quantize else None
        spare = partial(SpareWeights, optimizer, model) if traits.private else lambda: None
        most_bytes = math.inf
        if optimizer.level == "exact":
            most_bytes = MAX_GROWTH * (SERVER_BYTES + _weights(model)) - SERVER_BYTES - LIBRARY_BYTES
        load = partial(_load, torch.get_num_threads(), self._to_beat, most_bytes, samples[0], spare)
        convert = partial(build, model, step, samples)
        self._conversion = Conversion(
            optimizer, OPENVINO, self._subject, libraries=["openvino"], convert=convert, load=load
        )

    @property
    def is_over(self) -> bool:
        """Whether it will never answer a call."""
        has_engine = self._loaded and (self._loaded.engine or self._quantized)
        return not (self._conversion.pending or has_engine)

    def close(self, reason: str) -> None:
        self._conversion.cancel()
        self._optimizer.leave_out(OPENVINO, reason)
        if self._quantized is not None:
            self._quantized.close()
            self._optimizer.leave_out(INT8, reason)
        if self._loaded and self._loaded.engine:
            self._optimizer.engine_bytes -= self._loaded.entry.facts["bytes"]
        self._loaded = self._quantized = None

    def __call__(self, inputs: Inputs, plain: Callable[[Inputs], Any]) -> Any:
        """The output, or None if the caller must run the model."""
        if loaded := self._conversion.take():
            self._adopt(loaded)
            return None  # The weights may have moved, and the caller must see that before the model runs.
        if _signature(flat := pytree.tree_flatten(inputs)) != self._signature:
            return None
        tensors = [each for each in flat[0] if isinstance(each, torch.Tensor)]
        if self._loaded is not None and not fits(self._loaded.entry.facts["guard"], tensors):
            return None
        arrays = as_arrays(tensors)
        if calibration := self._quantized.calibration if self._quantized else self._calibration:
            calibration.add(arrays)
        if self._loaded is None:
            return None
        run_plain = partial(_run_plain, plain, inputs)
        outputs = self._quantized and self._quantized(
            arrays, lambda some: self._exactly(some, run_plain) or run_plain(some)
        )
        if not outputs and _size(tensors) <= self._most_size:
            outputs = self._exactly(arrays, run_plain)
        if not outputs:
            return None
        given = map(torch.from_numpy, outputs)
        return pytree.tree_unflatten([each and next(given) for each in self._outputs], self._output_layout)

    def _exactly(self, arrays: Arrays, plain: Callable[[Arrays], Arrays]) -> Arrays | None:
        if (loaded := self._loaded) is None or loaded.engine is None:
            return None
        if not fits(loaded.entry.facts["guard"], arrays):  # int8 may ask for some rows of a call.
            return None
        try:
            found = loaded.engine(arrays)
        except RuntimeError as error:
            expected = plain(arrays)  # If this raises too, the input is to blame.
            self._give_up(error)
            return expected
        if found is None or not self._schedule.due():
            return found
        expected = plain(arrays)
        try:
            self._judge.compare(as_tensors(found), as_tensors(expected), FLOAT_NOISE)
        except Unsafe as error:
            self._give_up(error)
            return expected
        self._release_memory()
        return found

    def _give_up(self, cause: Exception) -> None:
        self.close("it stands on the float32 engine, which was dropped")
        self._optimizer.drop(OPENVINO, cause)

    def _adopt(self, loaded: _Loaded) -> None:
        self._loaded, optimizer, gain = loaded, self._optimizer, loaded.entry.facts["gain"]
        if loaded.engine is None:
            optimizer.leave_out(OPENVINO, loaded.reason)
        else:
            if self._first_to_beat >= MIN_SPEED_UP * max(loaded.entry.facts["firstGain"], 1):
                self._most_size = self._middle_size
            optimizer.gains[OPENVINO], self._to_beat = gain, max(gain, self._to_beat)
            optimizer.engine_bytes += loaded.entry.facts["bytes"]
            optimizer.use(OPENVINO)
            self._release_memory()
        if self._calibration is not None:
            vectors, splits = self._traits.vectors, self._traits.splits
            self._quantized = Quantized(
                optimizer,
                self._subject,
                loaded.entry,
                self._calibration,
                self._to_beat,
                vectors=vectors,
                splits=splits,
            )
            self._calibration = None

    def _release_memory(self) -> None:
        if self._loaded and self._loaded.engine and self._loaded.spare:
            self.has_moved_weights |= self._loaded.spare.release(self._loaded.engine.addresses)


def why_not(optimizer: Optimizer, model: torch.nn.Module, sample: Inputs) -> str:
    """Why converting this model would be wasted, as far as that is cheap to see."""
    weights, tensors = _weights(model), tensors_in(sample)
    if not tensors or not all(is_dense(each) and each.dtype in _INPUT_TYPES for each in tensors):
        return "its inputs are not tensors of float32 or whole numbers"
    if torch.is_autocast_enabled("cpu") or any(each.dtype != torch.float32 for each in model.parameters()):
        return "the model is not in float32"
    if weights + sum(each.nbytes for each in tensors) < MIN_BYTES:
        return "the model is too small to gain"
    return why_not_copied(optimizer, model)


def why_not_copied(optimizer: Optimizer, model: torch.nn.Module) -> str:
    """Why an engine may not have its own copy of the weights."""
    if optimizer.level == "exact" and optimizer.shares_base:
        return COPIES_BASE
    if optimizer.level == "exact" and optimizer.has_siblings and _weights(model) > MAX_COPIED_BYTES:
        return "each of the model's workers would need its own copy of the weights; `fast` allows that"
    return ""


def _size(tensors: list[torch.Tensor]) -> int:
    return sum(each.numel() for each in tensors)


def _weights(model: torch.nn.Module) -> int:
    return sum(each.nbytes for each in model.parameters())


def _load(
    threads: int,
    to_beat: float,
    most_bytes: float,
    sample: Inputs,
    spare: Callable[[], SpareWeights | None],
    entry: Entry,
) -> _Loaded:
    # The engine wins a near tie with a copy in a lower precision, since it is exact.
    if (gain := entry.facts["gain"]) < max(MIN_SPEED_UP, to_beat / MIN_SPEED_UP):
        return _Loaded(entry, reason=f"it ran at only {gain / to_beat:.2f} times the speed without it")
    if (size := entry.facts["bytes"]) > most_bytes:
        return _Loaded(entry, reason=f"it takes {size / 1e6:.0f} MB, which only `fast` allows")
    engine = Engine(entry.folder, threads)
    if fits(entry.facts["guard"], arrays := as_arrays(tensors_in(sample))):
        engine.warm_up(arrays)
    return _Loaded(entry, engine, spare())


def _run_plain(plain: Callable[[Inputs], Any], like: Inputs, arrays: Arrays) -> Arrays:
    given = map(torch.from_numpy, arrays)
    return as_arrays(tensors_in(plain(copied(map_tensors(lambda _: next(given), like)))))


def _signature(flat: tuple[list[Any], Any]) -> Any:
    """All about a call's inputs but the sizes and values of its tensors."""
    leaves, layout = flat
    return layout, list(map(_kind, leaves)), torch.is_autocast_enabled("cpu")


def _kind(leaf: Any) -> Any:
    if isinstance(leaf, torch.Tensor):
        return leaf.dtype, leaf.dim(), leaf.layout
    return repr(leaf) if isinstance(leaf, PLAIN_DATA) else type(leaf)  # No sample holds another object.
