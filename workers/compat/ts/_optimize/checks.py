"""How a fast path is compared with the plain one."""

import math
import statistics
from collections import defaultdict, deque
from collections.abc import Callable
from typing import Any

import torch
from torch.utils import _pytree as pytree

from ts._optimize.optimizer import Unsafe

# Tolerances are for the worst row's error, as a share of that row's size. Both are root mean squares.
FLOAT_NOISE = 1e-4  # Another order of float32 sums moves an output by about 1e-6.
TF32_NOISE = 5e-3  # A GPU multiplies float32 with 10 bits of mantissa in convolutions, and often elsewhere.
MIN_SPEED_UP = 1.1  # A path that is timed is taken only if it is this much quicker.
SHORT_ROW = 8  # A row of fewer numbers, such as one score, can be near zero by chance.
REMEMBERED_ROWS = 64
PLAIN_DATA = torch.Tensor | int | float | str | None

Inputs = tuple[tuple[Any, ...], dict[str, Any]]  # A call's arguments.


class Judge:
    """Compares the outputs of one model, each row by its own size.

    A score that happens to be near zero would never pass that. So a short row counts as being at least as
    large as such rows usually are, up to a size of 1.
    """

    def __init__(self, least_size: float = 0) -> None:
        """`least_size` is for outputs whose scale is known. Any row counts as being at least that large."""
        self._least_size = least_size
        self._sizes: dict[int, deque[float]] = defaultdict(lambda: deque(maxlen=REMEMBERED_ROWS))

    def compare(self, found: Any, expected: Any, tolerance: float) -> None:
        """Raises Unsafe."""
        (found, layout), (expected, expected_layout) = map(pytree.tree_flatten, (found, expected))
        if layout != expected_layout:
            raise Unsafe("the output has another structure")
        for index, (one, other) in enumerate(zip(found, expected, strict=True)):
            if (error := self._error(index, one, other)) == math.inf:
                raise Unsafe("the output has other shapes, whole numbers or non-finite values")
            if error > tolerance:
                raise Unsafe(f"the output is off by {error:.2g} of its size, and {tolerance:g} is allowed")

    def distance(self, found: Any, expected: Any) -> float:
        """The greatest error among outputs of one structure."""
        pairs = zip(pytree.tree_leaves(found), pytree.tree_leaves(expected), strict=True)
        return max((self._error(index, *pair) for index, pair in enumerate(pairs)), default=0)

    def _error(self, index: int, found: Any, expected: Any) -> float:
        if not (isinstance(found, torch.Tensor) and isinstance(expected, torch.Tensor)):
            return 0 if type(found) is type(expected) and found == expected else math.inf
        if (found.shape, found.dtype) != (expected.shape, expected.dtype):
            return math.inf
        if not (expected.is_floating_point() and expected.numel()):
            return 0 if torch.equal(found, expected) else math.inf
        found, expected = (each.reshape(each.shape or 1).cpu().double() for each in (found, expected))
        odd = ~(found.isfinite() & expected.isfinite())
        if not torch.allclose(found[odd], expected[odd], equal_nan=True):
            return math.inf
        errors, sizes = (_row_sizes(each.masked_fill(odd, 0)) for each in (found - expected, expected))
        least = 0.0
        if expected[0].numel() < SHORT_ROW:
            self._sizes[index].extend(sizes.tolist())
            least = min(statistics.median_low(self._sizes[index]), 1)
        return float((errors / sizes.clamp(min=max(least, self._least_size, 1e-30))).max())


def _row_sizes(values: torch.Tensor) -> torch.Tensor:
    return values.reshape(len(values), -1).square().mean(dim=1).sqrt()


def noise(model: torch.nn.Module) -> float:
    """How far two right ways of running this model may differ."""
    weights = [each for each in model.parameters() if each.is_floating_point()]
    rounding = max((8 * torch.finfo(each.dtype).eps for each in weights), default=0)
    return max(rounding, TF32_NOISE if any(each.is_cuda for each in weights) else FLOAT_NOISE)


def speed_up(
    quick: Callable[[], Any], slow: Callable[[], Any], clock: Callable[[], float], rounds: int
) -> float:
    """They take turns, and each one's best round counts."""

    def seconds(function: Callable[[], Any]) -> float:
        started = clock()
        function()
        return max(clock() - started, 1e-9)

    before, after = zip(*((seconds(slow), seconds(quick)) for _ in range(rounds)), strict=True)
    return float(min(before) / min(after))


def int8_tolerance(*, vectors: bool) -> float:
    return 0.2 if vectors else 0.1  # The first is a cosine of 0.98.


def all_finite(output: Any) -> bool:
    return all(each.isfinite().all() for each in tensors_in(output) if each.is_floating_point())


def is_plain_data(values: Any) -> bool:
    """Whether it holds only tensors and constants. Anything else, such as a decoder's cache, may be state."""
    return all(isinstance(each, PLAIN_DATA) for each in pytree.tree_leaves(values))


def tensors_in(values: Any) -> list[torch.Tensor]:
    return [each for each in pytree.tree_leaves(values) if isinstance(each, torch.Tensor)]


def map_tensors(function: Any, values: Any) -> Any:
    return pytree.tree_map_only(torch.Tensor, function, values)


def copied(values: Any) -> Any:
    """A model may change its input in place, so each run but the last gets a copy."""
    return map_tensors(torch.Tensor.clone, values)
