"""Counting what a split's versions do, and rolling back one whose error rate passes the limit."""

import logging
import time
from collections.abc import Callable
from weakref import WeakKeyDictionary

from app.config.split import Rollback, Split
from app.metrics.collector import Metrics
from app.registry.registry import Registry
from app.registry.traffic import Period, roll_back, why_not_answering
from app.service.rollouts.tally import Answered, Compared, Counts, Event, Hung, Left, Tally
from app.tracing.records import RequestRecord
from workers.errors import ClientLeft, Unavailable
from workers.spec import ModelSpec

log = logging.getLogger("relight.registry")

_STACK_S = 5.0  # A hang is reported once its stack has been taken, which may take this long.


class Rollouts:
    """Event loop only."""

    def __init__(self, registry: Registry, metrics: Metrics) -> None:
        self.registry = registry
        # With several server processes, a follower sends its events to the owner's `count` instead.
        self.deliver: Callable[[str, float, Event], None] = self.count
        self._tallies: WeakKeyDictionary[Period, Tally] = WeakKeyDictionary()
        metrics.on_hang = self._hung

    def tally(self, name: str) -> Tally:
        """The model must have a period."""
        period = self.registry.periods[name]
        if period not in self._tallies:
            self._tallies[period] = Tally(period.split.min_requests)
        return self._tallies[period]

    def note(self, name: str, began: float, event: Event) -> None:
        """`began` is when the request did, by `time.monotonic`, which all the server's processes share."""
        if name in self.registry.periods and not self.registry.manager.draining:  # Shutting down is no fault.
            self.deliver(name, began, event)

    def answered(self, record: RequestRecord, status: int) -> None:
        """Count a prediction under the status that its client got."""
        spec, job = record.spec, record.job
        if spec is None or spec.name not in self.registry.periods:
            return
        if self.registry.is_shadow(spec.name, spec.version):  # Its counts are those of its copies.
            return
        if job is None and status < 400:  # It was stored as a job, and counts when that runs.
            return
        # These are meant to be turned away when the model is busy. A handler's exception is a 503 too.
        gives_way = record.low_priority or record.method == "call"
        refused = isinstance(job.error, Unavailable) if job else status == Unavailable.status
        if (job and job.request.background) or (gives_way and refused):
            return
        now = time.monotonic()
        if status == ClientLeft.status:
            self.note(spec.name, record.arrived, Left(spec.version, now))
        else:
            taken_s = now - record.arrived if job else None
            self.note(spec.name, record.arrived, Answered(spec.version, status >= 500, taken_s))

    def _hung(self, spec: ModelSpec) -> None:
        now = time.monotonic()
        self.note(spec.name, now, Hung(spec.version, now - spec.response_timeout_s - _STACK_S))

    def count(self, name: str, began: float, event: Event) -> None:
        period = self.registry.periods.get(name)
        if period is None or began < period.began:  # It belongs to an earlier split, or to earlier code.
            return
        (tally := self.tally(name)).add(event)
        limit = period.split.max_error_rate
        if limit is None or isinstance(event, Compared):
            return
        counts = tally.versions[event.version]
        if counts.is_over(limit):
            if counts.over_since is None:
                counts.over_since = {version: each.requests for version, each in tally.versions.items()}
            self._roll_back(name, event.version, period.split, tally)
        else:
            counts.over_since = None

    def warnings(self, name: str) -> list[str]:
        """One for each version that is over the limit, and keeps its traffic."""
        split, tally = self.registry.periods[name].split, self.tally(name)
        return [
            f"Version {version} is not rolled back, although {_fault(counts, split)}: {obstacle}"
            for version, counts in list(tally.versions.items())
            if counts.over_since is not None and version in self._judged(name, split)
            if (obstacle := self._obstacle(name, version, split, tally))
        ]

    def _judged(self, name: str, split: Split) -> list[str]:
        """Another version gets only the requests that name it, and has nothing to lose."""
        weighted = [version for version, weight in split.weights.items() if weight]
        return [*(weighted or self._default(name)), *filter(None, [split.shadow])]

    def _default(self, name: str) -> list[str]:
        return [
            each.version for each in self.registry.listed_versions(name) if self.registry.is_default(each)
        ]

    def _heirs(self, name: str, version: str, split: Split) -> list[str]:
        """The versions that would answer without this one."""
        others = [each for each, weight in split.weights.items() if weight and each != version]
        able = [each for each in others if not why_not_answering(self.registry, name, each)]
        barred = {version, *(each.version for each in self.registry.rollbacks.get(name, ()))}
        defaults = [each for each in self._default(name) if each not in barred]
        return able or [each for each in defaults if not why_not_answering(self.registry, name, each)]

    def _obstacle(self, name: str, version: str, split: Split, tally: Tally) -> str:
        if version == split.shadow:
            return ""
        if not (heirs := self._heirs(name, version, split)):
            return "no other version can take its requests"
        if version not in self._default(name):
            return ""
        # Bad inputs or a database that is down fail every version, and the busiest is the first to show it.
        before = tally.versions[version].over_since or {}
        for heir in heirs:
            counts = tally.versions[heir]
            if counts.requests - before.get(heir, 0) < counts.window or counts.over_since is not None:
                return f"it is the default version, and {heir} has not since done better over as many"
        return ""

    def _roll_back(self, name: str, version: str, split: Split, tally: Tally) -> None:
        if version not in self._judged(name, split):
            return
        counts = tally.versions[version]
        if obstacle := self._obstacle(name, version, split, tally):
            if version not in tally.warned:
                tally.warned.add(version)
                message = "Not rolled back, although %s: %s"
                log.warning(message, _fault(counts, split), obstacle, extra={"model": f"{name}/{version}"})
            return
        heirs = " and ".join(self._heirs(name, version, split))
        outcome = "It gets no more copies" if version == split.shadow else f"Its requests now go to {heirs}"
        why = why_not_answering(self.registry, name, version)
        rollback = Rollback(
            version=version,
            time=time.time(),
            errors=counts.recent_errors,
            requests=counts.window,
            max_error_rate=split.max_error_rate or 0,
            reason=f"{why + ', so ' if why else ''}{_fault(counts, split)}. {outcome}",
        )
        roll_back(self.registry, name, rollback)


def _fault(counts: Counts, split: Split) -> str:
    rate, limit = 100 * counts.recent_errors / counts.window, 100 * (split.max_error_rate or 0)
    failed = f"{counts.recent_errors} of its last {counts.window} requests failed"
    return f"{failed} ({rate:.3g}%), and max_error_rate is {limit:.3g}%"
