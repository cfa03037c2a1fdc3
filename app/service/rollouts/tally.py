"""What has happened under one split. With several server processes, the owner keeps it for all."""

import itertools
import math
from bisect import bisect_left
from collections import Counter, defaultdict, deque
from functools import partial
from typing import NamedTuple

from app.metrics.catalog import FINE_SECONDS
from app.service.rollouts.comparing import Verdict, rank
from app.service.rollouts.differences import Difference

MAX_LARGEST = 10


class Answered(NamedTuple):
    """A request or a copy has ended."""

    version: str
    failed: bool
    taken_s: float | None  # A refusal has no time.


class Diverted(NamedTuple):
    """A request went elsewhere, because this version cannot load."""

    version: str


class Left(NamedTuple):
    """A client gave up. Only a hang that is found later makes that the version's error."""

    version: str
    at: float  # By `time.monotonic`.


class Hung(NamedTuple):
    version: str
    since: float


class Compared(NamedTuple):
    version: str  # The live one.
    request_id: str
    verdict: Verdict
    taken_s: tuple[float, float] | None  # The live request's and the copy's, if both ran.


Event = Answered | Diverted | Left | Hung | Compared


class Example(NamedTuple):
    version: str
    request_id: str
    difference: Difference


class Latency:
    def __init__(self) -> None:
        self._counts = [0] * (len(FINE_SECONDS) + 1)
        self._sum_s = self._most_s = 0.0

    def add(self, seconds: float) -> None:
        self._counts[bisect_left(FINE_SECONDS, seconds)] += 1
        self._sum_s += seconds
        self._most_s = max(self._most_s, seconds)

    def in_ms(self) -> dict[str, float] | None:
        """A percentile is its bucket's bound, so it is at most a fifth too high."""
        below = list(itertools.accumulate(self._counts))
        if not below[-1]:
            return None
        found = {"mean": self._sum_s / below[-1]}
        for name, share in ("p50", 0.5), ("p99", 0.99):
            found[name] = min((*FINE_SECONDS, math.inf)[bisect_left(below, share * below[-1])], self._most_s)
        return {name: round(seconds * 1000, 2) for name, seconds in found.items()}


class Counts:
    """One version's."""

    def __init__(self, window: int) -> None:
        self.requests = self.errors = 0
        self.latency = Latency()
        self.left: deque[float] = deque(maxlen=window)
        self.recent_errors = 0  # Among the last `window` requests, diverted ones included.
        self._recent: deque[bool] = deque(maxlen=window)
        self.window = window
        # While it is over the limit: how many requests each version had had when that began.
        self.over_since: dict[str, int] | None = None

    def add(self, *, failed: bool, diverted: bool = False) -> None:
        if not diverted:
            self.requests += 1
            self.errors += failed
        self.recent_errors += failed - (len(self._recent) == self.window and self._recent[0])
        self._recent.append(failed)

    def is_over(self, limit: float) -> bool:
        return len(self._recent) == self.window and self.recent_errors / self.window > limit


class Tally:
    def __init__(self, window: int) -> None:
        self.versions: defaultdict[str, Counts] = defaultdict(partial(Counts, window))
        self.results = Counter[str]()
        self.latencies = {"live": Latency(), "shadow": Latency()}
        self.largest: list[Example] = []
        self.largest_amount = 0.0
        self.warned: set[str] = set()  # The versions of which the log has said that they stay.

    def add(self, event: Event) -> None:
        counts = self.versions[event.version]
        if isinstance(event, Answered):
            counts.add(failed=event.failed)
            if event.taken_s is not None:
                counts.latency.add(event.taken_s)
        elif isinstance(event, Diverted):
            counts.add(failed=True, diverted=True)
        elif isinstance(event, Left):
            counts.left.append(event.at)
        elif isinstance(event, Hung):
            for _ in (at for at in counts.left if at >= event.since):
                counts.add(failed=True)
            counts.left.clear()
        else:
            self.results[event.verdict.result] += 1
            for latency, seconds in zip(self.latencies.values(), event.taken_s or (), strict=False):
                latency.add(seconds)
            if difference := event.verdict.largest:
                self._keep(Example(event.version, event.request_id, difference))

    def _keep(self, new: Example) -> None:
        """Differences with an amount and without one each have half of the places, if they need them."""
        self.largest_amount = max(self.largest_amount, new.difference.amount or 0)
        self.largest.append(new)
        self.largest.sort(key=lambda each: -rank(each.difference))
        if len(self.largest) > MAX_LARGEST:
            unmeasured = sum(each.difference.amount is None for each in self.largest)
            del self.largest[0 if unmeasured > MAX_LARGEST // 2 else -1]  # The oldest, or the smallest.
