"""Where two answers differ. Shadows and `relight check` share this. It blocks, so keep it off the loop."""

import math
import sys
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

MIN_VECTOR_LENGTH = 16
ROUNDING = 1e-5  # The share by which large floats may differ, unless the tolerance is smaller still.
# A cosine is blind to a vector's scale, and nearly so to one wrong number among many. These two limits go
# with a `min_cosine` of 0.999, and grow in proportion to the angle that it allows.
LENGTH_SHARE, DEVIATION_SHARE = 0.005, 0.2

_EXACT_IN_FLOAT32 = 2**24  # Above it every float32 is whole, so being whole says nothing.
_NOISE = 1e-6  # A vector with no larger number has no direction to speak of.
_VALUES_IN_A_TURN = 2**13

Path = tuple[str | int, ...]
Kind = Literal["number", "integer", "vector", "top", "value", "keys", "length", "status"]


class Difference(NamedTuple):
    path: Path
    kind: Kind
    one: Any
    other: Any
    amount: float | None = None  # The gap between two numbers, or the largest in a list.
    cosine: float | None = None


@dataclass(frozen=True)
class Comparer:
    """By default, any difference in value counts."""

    tolerance: float = 0
    min_cosine: float = 1
    ignore: Collection[str] = ()  # Keys, at any depth.
    key_order: bool = False
    aliases: Collection[tuple[str, str]] = ()  # A text in the second answer, and what it stands for.
    pause: Callable[[], None] = lambda: None  # It is called often, and may let other threads run.

    def differences(self, one: Any, other: Any, path: Path = ()) -> Iterator[Difference]:
        """The answers hold JSON's values, bytes and NumPy's arrays. Raises RecursionError."""
        self.pause()
        if _is_number(one) and _is_number(other):
            yield from self._numbers(one, other, path)
        elif isinstance(one, dict) and isinstance(other, dict):
            yield from self._objects(one, other, path)
        elif isinstance(one, list) and isinstance(other, list):
            yield from self._lists(one, other, path)
        elif hasattr(one, "dtype") and hasattr(other, "dtype"):
            yield from self._arrays(one, other, path)
        elif hasattr(one, "dtype") or hasattr(other, "dtype"):
            yield from self.differences(self._as_list(one), self._as_list(other), path)
        elif type(one) is not type(other) or (one != other and one != self._respelt(other)):
            yield Difference(path, "value", one, other)

    def _respelt(self, value: Any) -> Any:
        for alias, meaning in self.aliases:
            if isinstance(value, str):
                value = value.replace(alias, meaning)
            elif isinstance(value, bytes):
                value = value.replace(alias.encode(), meaning.encode())
        return value

    def _numbers(self, one: float, other: float, path: Path) -> Iterator[Difference]:
        if one == other or (one != one and other != other):  # NaN is the same as NaN.
            return
        is_whole = one % 1 == other % 1 == 0
        if is_whole and int in (type(one), type(other)):
            if (count := abs(int(one) - int(other))) > self.tolerance:
                yield Difference(path, "integer", one, other, _as_amount(count))
        elif not (abs(one) <= sys.float_info.max and abs(other) <= sys.float_info.max):
            yield Difference(path, "value", one, other)
        else:
            size = max(abs(one), abs(other))
            rounding = 0 if is_whole and size < _EXACT_IN_FLOAT32 else min(self.tolerance, ROUNDING) * size
            if (gap := abs(one - other)) > max(self.tolerance, rounding):
                yield Difference(path, "number", one, other, _as_amount(gap))

    def _objects(self, one: dict[str, Any], other: dict[str, Any], path: Path) -> Iterator[Difference]:
        keys, others = ([key for key in self._paced(each) if key not in self.ignore] for each in (one, other))
        shared = [key for key in self._paced(keys) if key in other]
        if self.key_order and keys != others:
            yield Difference(path, "keys", keys, others)
        elif not len(keys) == len(others) == len(shared):
            lost = [key for key in self._paced(keys) if key not in other]
            yield Difference(path, "keys", lost, [key for key in self._paced(others) if key not in one])
        else:
            yield from self._top(shared, one, other, path)
        for key in shared:
            yield from self.differences(one[key], other[key], (*path, key))

    def _lists(self, one: list[Any], other: list[Any], path: Path) -> Iterator[Difference]:
        if len(one) != len(other):
            yield Difference(path, "length", one, other)
        elif len(one) >= MIN_VECTOR_LENGTH and self._are_floats(one) and self._are_floats(other):
            yield from self._arrays(self._as_array(one), self._as_array(other), path)
        else:
            yield from self._top(range(len(one)), one, other, path)
            for index, pair in enumerate(zip(one, other, strict=True)):
                yield from self.differences(*pair, (*path, index))

    def _top(self, labels: Collection[Any], one: Any, other: Any, path: Path) -> Iterator[Difference]:
        """Scores may each be within the tolerance, and still put another label first. A tie does not."""
        pairs = [(one[label], other[label]) for label in self._paced(labels)]
        if not all(_is_score(a) and _is_score(b) for a, b in self._paced(pairs)):
            return
        if not any(type(a) is float for a, _ in self._paced(pairs)):  # They are counts or ids.
            return
        best, other_best = (max(self._paced(labels), key=each.__getitem__) for each in (one, other))
        if one[best] > one[other_best] and other[other_best] > other[best]:
            gap = max(abs(a - b) for a, b in self._paced(pairs))
            yield Difference(path, "top", best, other_best, _as_amount(gap))

    def _arrays(self, one: Any, other: Any, path: Path) -> Iterator[Difference]:
        """Each row along the last axis is compared as a list would be. Only the worst row is reported."""
        import numpy as np

        kinds = {one.dtype.kind, other.dtype.kind}
        if one.shape != other.shape:
            yield Difference((*path, "shape"), "value", list(one.shape), list(other.shape))
        elif not (kinds <= set("iuf") or kinds == {"b"}):
            yield from self._lists(self._as_list(one.ravel()), self._as_list(other.ravel()), path)
        elif one.size:
            with np.errstate(all="ignore"):
                found = self._worst_row(one, other, floats="f" in kinds)
            if found:
                yield found._replace(path=(*path, *found.path))

    def _worst_row(self, one: Any, other: Any, *, floats: bool) -> Difference | None:
        import numpy as np

        width = one.shape[-1] if one.ndim else 1
        x, y = (each.astype(float).reshape(-1, width) for each in (one, other))

        def at(index: Any, kind: Kind, *measures: float | None) -> Difference:
            place = tuple(map(int, np.unravel_index(index, one.shape)))
            return Difference(place, kind, one[place].item(), other[place].item(), *measures)

        if one.dtype.kind == "b":
            return at((x != y).argmax(), "value") if (x != y).any() else None
        if not floats:  # As floats, two huge integers may be equal.
            gaps = np.maximum(abs(x - y), (one != other).reshape(x.shape))
            return at(gaps.argmax(), "integer", float(gaps.max())) if gaps.max() > self.tolerance else None
        finite = np.isfinite(x) & np.isfinite(y)
        if (unlike := ~(finite | (x == y) | (np.isnan(x) & np.isnan(y)))).any():
            return at(unlike.argmax(), "value")
        rows = np.arange(len(x))
        best, other_best = (np.where(finite, each, -np.inf).argmax(1) for each in (x, y))
        top_changed = (x[rows, best] > x[rows, other_best]) & (y[rows, other_best] > y[rows, best])
        x[~finite] = y[~finite] = 0

        gaps, sizes = abs(x - y), np.maximum(abs(x), abs(y))
        whole = (x == np.rint(x)) & (y == np.rint(y)) & (sizes < _EXACT_IN_FLOAT32)
        rounding = np.where(whole, 0, min(self.tolerance, ROUNDING) * sizes)
        beyond = (gaps > np.maximum(self.tolerance, rounding)).any(1)
        gap, size = gaps.max(1), sizes.max(1)

        # Scaled, the squares can neither overflow nor vanish. A row of zeros has NaN for its cosine.
        a, b = x / size[:, None], y / size[:, None]
        length, other_length = np.sqrt((a * a).sum(1)), np.sqrt((b * b).sum(1))
        cosine = (a * b).sum(1) / (length * other_length)
        has_cosine = np.isfinite(cosine) & (width >= MIN_VECTOR_LENGTH)
        are_probabilities = (x >= 0).all(1) & (abs(x.sum(1) - 1) < 0.01)
        is_vector = has_cosine & (size > _NOISE) & ~whole.all(1) & ~are_probabilities
        slack = math.sqrt((1 - self.min_cosine) / 0.001)
        is_apart = (
            (cosine < self.min_cosine)
            | (abs(other_length / length - 1) > LENGTH_SHARE * slack)
            | ((beyond | (not slack)) & (gap / size > DEVIATION_SHARE * slack * a.std(1)))
        )

        differs = (gap > 0) & np.where(is_vector, is_apart, beyond | top_changed)
        if not differs.any():
            return None
        row = np.where(differs, gap, -1).argmax()
        measures = _as_amount(gap[row]), float(cosine[row].clip(-1, 1)) if has_cosine[row] else None
        found = at(row * width + gaps[row].argmax(), "vector" if is_vector[row] else "number", *measures)
        if top_changed[row] and not (is_vector[row] or whole[row].all()):
            return Difference(found.path[:-1], "top", int(best[row]), int(other_best[row]), *measures)
        return found

    def _are_floats(self, values: list[Any]) -> bool:
        """Some encoders write 0.0 as 0, so a few may be integers. A list of nothing else holds ids."""
        return all(map(_is_score_or_nan, self._paced(values))) and float in map(type, self._paced(values))

    def _as_array(self, values: list[Any]) -> Any:
        import numpy as np

        return np.fromiter(self._paced(values), float, len(values))

    def _as_list(self, value: Any) -> Any:
        if not hasattr(value, "dtype"):
            return value
        if value.ndim > 1:
            return list(self._paced(value))
        if value.size <= _VALUES_IN_A_TURN:
            return value.tolist()
        starts = range(0, value.size, _VALUES_IN_A_TURN)
        return [each for at in starts for each in self._paced(value[at : at + _VALUES_IN_A_TURN].tolist())]

    def _paced(self, values: Iterable[Any]) -> Iterator[Any]:
        for count, value in enumerate(values):
            if count % 256 == 255:
                self.pause()
            yield value


def _is_number(value: Any) -> bool:
    return type(value) in (int, float)  # True is no number.


def _is_score_or_nan(value: Any) -> bool:
    return type(value) is float or (type(value) is int and abs(value) < _EXACT_IN_FLOAT32)


def _is_score(value: Any) -> bool:
    return _is_score_or_nan(value) and math.isfinite(value)


def _as_amount(gap: float) -> float:
    return float(min(gap, sys.float_info.max))
