"""A model's int8 engine: calibrate it on the first inputs, try it on the next ones, and then use it."""

import contextlib
import json
import shutil
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from ts._optimize.checks import MIN_SPEED_UP, Judge, int8_tolerance
from ts._optimize.engines.build import quantize
from ts._optimize.engines.cache import NOTES, Entry
from ts._optimize.engines.conversion import Conversion
from ts._optimize.engines.int8 import Calibration, Trial, is_in_range, leads, row_ids
from ts._optimize.engines.runtime import Arrays, Engine, as_tensors
from ts._optimize.optimizer import COLLECTING, ON_TRIAL, Optimizer, Unsafe
from ts._optimize.schedule import Schedule

INT8 = "OpenVINO in int8"


class _Loaded(NamedTuple):
    engine: Engine
    entry: Entry
    trial: Trial


class Quantized:
    """`source` is the float32 graph, and `to_beat` the gain of what answers without int8.

    With `splits`, some rows of a call may be run again without the others.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        subject: Any,
        source: Entry,
        calibration: Calibration,
        to_beat: float,
        *,
        vectors: bool,
        splits: bool,
    ) -> None:
        self._optimizer, self._subject, self._source, self._to_beat = optimizer, subject, source, to_beat
        self._vectors, self._splits = vectors, splits
        self._tolerance = int8_tolerance(vectors=vectors)
        self._judge, self._schedule = Judge(), Schedule()
        self._loaded: _Loaded | None = None
        self._has_tried_few = False
        self.calibration: Calibration | None = calibration
        self._conversion = self._convert(None)  # An earlier worker may have left one.
        optimizer.leave_out(INT8, COLLECTING)

    def close(self) -> None:
        self._conversion.cancel()
        self._unload()
        self.calibration = None

    def __call__(self, arrays: Arrays, exactly: Callable[[Arrays], Arrays]) -> Arrays | None:
        """The outputs, or None if int8 is not for these inputs. `exactly` gives them in float32."""
        self._advance()
        if (loaded := self._loaded) is None or not is_in_range(arrays, loaded.entry.facts["ranges"]):
            return None
        ids = [] if loaded.trial.is_over else row_ids(arrays)
        is_new = not loaded.trial.has_passed(ids)
        if (
            is_new
            and not loaded.entry.facts["isEnough"]
            and not set(ids) <= set(loaded.entry.facts["calibratedOn"])
        ):
            return None  # It has seen too few inputs to be tried on others.
        try:
            found = loaded.engine(arrays)
        except RuntimeError as error:
            expected = exactly(arrays)  # If this raises too, the input is to blame.
            self._give_up(loaded, error)
            return expected
        if found is None:
            return None
        try:
            if is_new or self._schedule.due():
                self._compare(loaded, ids, found, answer := exactly(arrays))
            else:
                self._optimizer.use(INT8)
                answer = self._without_near_ties(loaded.trial, arrays, found, exactly)
            self._check_gain(loaded)
        except Unsafe as error:
            self._give_up(loaded, error)
        return answer

    def _give_up(self, loaded: _Loaded, cause: Exception) -> None:
        self._optimizer.drop(INT8, cause)
        shutil.rmtree(loaded.entry.folder, ignore_errors=True)  # The next worker calibrates afresh.
        self.close()

    def _without_near_ties(
        self, trial: Trial, arrays: Arrays, found: Arrays, exactly: Callable[[Arrays], Arrays]
    ) -> Arrays:
        if trial.near_tie < 0 or (scores := self._scores(found)) is None:
            return found
        trial.latest_leads.extend(margins := leads(scores))
        if not (close := margins <= trial.near_tie).any():
            return found
        if not self._splits:
            return exactly(arrays)
        (scores[close],) = exactly([each[close] for each in arrays])
        return found

    def _scores(self, outputs: Arrays) -> np.ndarray | None:
        """The output, if it may be a classifier's."""
        is_table = len(outputs) == 1 and outputs[0].ndim == 2 and outputs[0].shape[1] > 1
        return outputs[0] if is_table and not self._vectors else None

    def _compare(self, loaded: _Loaded, ids: list[str], found: Arrays, expected: Arrays) -> None:
        self._judge.compare(as_tensors(found), as_tensors(expected), self._tolerance)
        if (trial := loaded.trial).is_over:
            return
        trial.note(ids, self._scores(found), self._scores(expected))
        if trial.is_over:
            with contextlib.suppress(OSError):  # The cache has let the entry go.
                (loaded.entry.folder / NOTES).write_text(json.dumps({"nearTie": max(trial.near_tie, -1)}))

    def _check_gain(self, loaded: _Loaded) -> None:
        """A near tie is run twice, so with many of them int8 is the slower."""
        share = loaded.trial.share_of_near_ties
        if self._to_beat / self._gain(loaded.entry) + share > 1 / MIN_SPEED_UP:
            raise Unsafe(f"it left the top class in doubt for {share:.0%} of the latest inputs")

    # Getting the engine.

    def _advance(self) -> None:
        if loaded := self._conversion.take():
            self._adopt(loaded)
        if self._conversion.has_failed:
            self.calibration = None
        if (calibration := self.calibration) is None or self._conversion.pending:
            return
        if self._loaded and calibration.is_within(self._loaded.entry.facts["calibratedOn"]):
            return  # An earlier worker was sent the same few inputs.
        if calibration.is_enough or (calibration.is_stalled and not self._has_tried_few):
            if self._loaded:
                shutil.rmtree(self._loaded.entry.folder, ignore_errors=True)
                self._unload()
            least_gain = MIN_SPEED_UP * self._to_beat / self._source.facts["gain"]
            self._conversion = self._convert(
                partial(_quantize, self._source.folder, calibration, self._tolerance, least_gain)
            )
            self._has_tried_few = True
            self.calibration = None if calibration.is_enough else calibration

    def _convert(self, convert: Callable[[Path], dict[str, Any]] | None) -> Conversion[_Loaded]:
        load = partial(_load, torch.get_num_threads())
        libraries = "openvino", "nncf"
        return Conversion(
            self._optimizer, INT8, self._subject, libraries=libraries, convert=convert, load=load
        )

    def _adopt(self, loaded: _Loaded) -> None:
        if (gain := self._gain(loaded.entry)) < MIN_SPEED_UP * self._to_beat:
            self._optimizer.leave_out(
                INT8, f"it ran at only {gain / self._to_beat:.2f} times the speed without it"
            )
            self.calibration = None
            return
        self._loaded = loaded
        self._optimizer.gains[INT8] = gain
        self._optimizer.engine_bytes += loaded.entry.facts["bytes"]
        self._optimizer.leave_out(INT8, ON_TRIAL)
        if loaded.entry.facts["isEnough"]:
            self.calibration = None

    def _unload(self) -> None:
        if self._loaded is not None:
            self._optimizer.engine_bytes -= self._loaded.entry.facts["bytes"]
        self._loaded = None

    def _gain(self, entry: Entry) -> float:
        return float(entry.facts["gain"] * self._source.facts["gain"])


def _quantize(
    source: Path, calibration: Calibration, tolerance: float, least_gain: float, folder: Path
) -> dict[str, Any]:
    return quantize(source, calibration.samples, tolerance, least_gain, folder) | calibration.facts()


def _load(threads: int, entry: Entry) -> _Loaded:
    verdict = None
    with contextlib.suppress(OSError, ValueError):  # No worker has finished its trial.
        verdict = json.loads((entry.folder / NOTES).read_bytes())
    return _Loaded(Engine(entry.folder, threads), entry, Trial(entry.facts["calibratedOn"], verdict))
