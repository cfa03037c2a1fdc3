"""The inputs that int8 is calibrated on, and its trial on other inputs."""

import hashlib
import math
from collections import deque
from collections.abc import Sequence
from typing import Any

import numpy as np

from ts._optimize.engines.runtime import Arrays

CALIBRATION_ROWS = 32  # Different ones. More are kept if they come while the converter is busy.
MAX_CALIBRATION_ROWS, MAX_CALIBRATION_BYTES = 256, 32 * 2**20
REPEATED_CALLS = 16  # After this many with no new row, as in a benchmark, the few that there are must do.
TRIAL_ROWS = 100
MIN_TOKENS = 8  # A text of one word can be off by three times as much as a sentence.
RANGE_MARGIN = 0.1  # How far an input may go beyond the calibration's range, as a share of that range.
LEAST_SPREAD = 0.25  # A row whose values spread less than this share of any sample's would round badly.


def row_ids(arrays: Sequence[np.ndarray]) -> list[str]:
    """They only tell whether an input has been seen before."""
    together = len({each.shape[:1] for each in arrays}) > 1 or max(each.ndim for each in arrays) < 2
    rows = [arrays] if together else zip(*arrays, strict=True)
    return [hashlib.sha256(b"".join(each.tobytes() for each in row)).hexdigest()[:16] for row in rows]


class Calibration:
    """The first inputs of a worker."""

    def __init__(self) -> None:
        self.samples: list[Arrays] = []
        self._ids: set[str] = set()
        self._bytes = self._repeats = 0

    def add(self, arrays: Arrays) -> None:
        if self._is_full or _is_short(arrays) or not all(np.isfinite(each).all() for each in arrays):
            return
        if self._ids.issuperset(ids := row_ids(arrays)):
            self._repeats += 1
        else:
            self.samples.append([each.copy() for each in arrays])
            self._ids.update(ids)
            self._bytes, self._repeats = self._bytes + sum(each.nbytes for each in arrays), 0

    @property
    def _is_full(self) -> bool:
        return len(self._ids) >= MAX_CALIBRATION_ROWS or self._bytes >= MAX_CALIBRATION_BYTES

    @property
    def is_enough(self) -> bool:
        return self._is_full or len(self._ids) >= CALIBRATION_ROWS

    @property
    def is_stalled(self) -> bool:
        return self._repeats >= REPEATED_CALLS

    def is_within(self, ids: Sequence[str]) -> bool:
        return self._ids.issubset(ids)

    def facts(self) -> dict[str, Any]:
        """For each input of floats: its least value, its greatest, and the least spread within a row."""
        ranges = [
            [min(map(np.min, each)), max(map(np.max, each)), min(_spreads(one).min() for one in each)]
            if each[0].dtype == np.float32
            else []
            for each in zip(*self.samples, strict=True)
        ]
        floats = [list(map(float, each)) for each in ranges]
        return {"ranges": floats, "calibratedOn": sorted(self._ids), "isEnough": self.is_enough}


def is_in_range(arrays: Arrays, ranges: list[list[float]]) -> bool:
    """int8 clips what is larger than it was calibrated for, and rounds away what is much smaller."""
    if _is_short(arrays):
        return False
    for array, limits in zip(arrays, ranges, strict=True):
        if limits:
            least, greatest, spread = limits
            margin = RANGE_MARGIN * (greatest - least)
            if not least - margin <= array.min() <= array.max() <= greatest + margin:
                return False
            if _spreads(array).min() < LEAST_SPREAD * spread:
                return False
    return True


def _is_short(arrays: Arrays) -> bool:
    """Whether they are empty, or a few tokens."""
    tokens = (each for each in arrays if each.ndim == 2 and each.dtype.kind == "i")
    return not all(each.size for each in arrays) or any(each.shape[1] < MIN_TOKENS for each in tokens)


def _spreads(array: np.ndarray) -> np.ndarray:
    spreads: np.ndarray = np.ptp(array.reshape(len(array) if array.ndim > 1 else 1, -1), axis=1)
    return spreads


class Trial:
    """Until int8 has passed on enough rows that it was not calibrated on, each new row is run both ways.

    It also finds `near_tie`: the widest lead that int8 ever gave to a wrong class. A row whose top class
    leads by no more is left to float32. Of later rows like these, at most 1 in 101 then changes its class.
    """

    def __init__(self, calibrated_on: Sequence[str], verdict: dict[str, float] | None) -> None:
        self._calibrated_on = set(calibrated_on)
        self._compared: set[str] = set()
        self.latest_leads: deque[float] = deque(maxlen=TRIAL_ROWS)  # They go on after the trial.
        self.is_over = verdict is not None
        self.near_tie = verdict["nearTie"] if verdict else -math.inf

    def has_passed(self, ids: Sequence[str]) -> bool:
        return self._compared.issuperset(ids)

    def note(self, ids: Sequence[str], found: np.ndarray | None, expected: np.ndarray | None) -> None:
        """These rows were within the tolerance. For a classifier, give both ways' scores."""
        if found is not None and expected is not None:
            margins = leads(found)
            changed = found.argmax(axis=1) != expected.argmax(axis=1)
            self.near_tie = float(margins[changed].max(initial=self.near_tie))
            self.latest_leads.extend(margins)
        self._compared.update(ids)
        self.is_over = len(self._compared - self._calibrated_on) >= TRIAL_ROWS

    @property
    def share_of_near_ties(self) -> float:
        """Among the last `TRIAL_ROWS` rows."""
        return sum(lead <= self.near_tie for lead in self.latest_leads) / TRIAL_ROWS


def leads(scores: np.ndarray) -> np.ndarray:
    """By how much each row's top class is ahead of its second."""
    second, first = np.partition(scores, -2, axis=1)[:, -2:].T
    margins: np.ndarray = first - second
    return margins
