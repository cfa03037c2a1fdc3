"""The series of one model version."""

import contextlib
import functools
import logging
import math
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import get_args

from app.metrics.series import Count, Labels, Series
from app.metrics.store import MAX_TEXT_CHARS, BadMetric, Store
from workers import failures
from workers.messages import Sample
from workers.outcome import Stages
from workers.spec import ModelSpec

logger = logging.getLogger(__name__)

MAX_CUSTOM_SERIES = 1000
MAX_STAGES = 32  # A handler may name its own. Any more are counted as "other".
MAX_WARNINGS = 20
MAX_LOAD_TIMES = 1024

_ANSWERS = ("relight_requests_total", "relight_shadow_requests_total")


@dataclass
class Streak:
    """Requests that have failed, with no success between them. Times are in seconds since the epoch."""

    successes: float  # How many there had been before it.
    since: float
    last: float = 0
    requests: int = 0
    errors: int = 0  # Those with a 5xx.


class _ByLabel(dict[object, Series]):
    """A series for each value of one label, made on first use."""

    def __init__(self, hold: Callable[[str], Series], first: Iterable[object], most: float) -> None:
        self._hold, self._most = hold, most
        self.update({value: hold(str(value)) for value in first})

    def __missing__(self, value: object) -> Series:
        if len(self) >= self._most and value != "other":
            return self["other"]
        return self.setdefault(value, self._hold(str(value).encode(errors="replace").decode()))


class ModelMetrics:
    """Looks its series up once, so that counting a request is only arithmetic."""

    def __init__(self, store: Store, spec: ModelSpec) -> None:
        self._store = store
        self._spec = spec
        self._held: list[Series] = []
        self._of_successes: set[Series] = set()  # Each refused request adds these up, so they are kept apart.
        self._custom: dict[tuple[str, str, Labels], Series] = {}
        self._added: dict[tuple[str, Labels], Series] = {}  # The series that other processes' counts go into.
        self._warned: set[str] = set()
        self._streak: Streak | None = None

        self.labels: Labels = (("model_name", spec.name), ("model_version", spec.version))
        self.queue_wait = self._hold("relight_queue_wait_seconds", self.labels)
        self.handler_time = self._hold("relight_handler_duration_seconds", self.labels)
        self.batch_size = self._hold("relight_batch_size", self.labels)
        self.restarts = self._hold("relight_restarts_total", self.labels)
        self.low_priority = self._hold("relight_low_priority_requests_total", self.labels)
        self.wakes = self._hold("relight_wakes_total", self.labels)
        self.sleeps = self._hold("relight_sleeps_total", self.labels)
        # A series that began at 1 would hide the first failure from Prometheus's `increase`.
        self.failures = self._by_label("relight_failures_total", "kind", get_args(failures.Kind))
        self.requests = self._by_label("relight_requests_total", "status", (200, 500, 503, 504))
        self.copies = self._by_label("relight_shadow_requests_total", "status")
        self.shadow_time = self._by_label("relight_shadow_response_seconds", "side")
        self._stages = self._by_label("relight_stage_seconds_total", "stage", most=MAX_STAGES)
        # TorchServe tells requests apart by whether their URL named the version.
        self.by_default = self._request_counters("default")
        self.by_version = self._request_counters(spec.version)
        self.last_batch_s = 0.0
        self._prediction_time: Series | None = None
        with contextlib.suppress(BadMetric):  # A metrics_config may leave it out.
            labels = (("ModelName", spec.name), ("Level", "Model"))
            self._prediction_time = store.custom("PredictionTime", "gauge", "ms", labels)
            self._held.append(self._prediction_time)
        self.load_ms: dict[int, float] = {}

    # These two have a hundred buckets each, so they appear with their first value.

    @functools.cached_property
    def response_time(self) -> Series:
        return self._hold("relight_response_seconds", self.labels)

    @functools.cached_property
    def first_piece_time(self) -> Series:
        return self._hold("relight_first_piece_seconds", self.labels)

    @functools.cached_property
    def comparisons(self) -> _ByLabel:
        """Only a shadow has these."""
        return self._by_label("relight_shadow_comparisons_total", "result", ("same", "different"))

    @property
    def streak(self) -> Streak | None:
        """The failures since the last success. It shows in the counters, so a success costs nothing here."""
        return self._streak if self._streak and self._streak.successes == self._successes() else None

    def note_error(self, status: int, count: int = 1) -> None:
        streak = self._streak = self.streak or Streak(self._successes(), time.time())
        streak.last = time.time()
        streak.requests += count
        streak.errors += count * (status >= 500)

    def _successes(self) -> float:
        return sum(series.value for series in self._of_successes)

    def loaded(self, worker_id: int, load_s: float) -> None:
        self.load_ms[worker_id] = load_s * 1e3
        if len(self.load_ms) > MAX_LOAD_TIMES:
            del self.load_ms[next(iter(self.load_ms))]

    def batch_finished(self, size: int, handler_s: float, stages: Stages = ()) -> None:
        for stage, seconds in stages:
            self._stages[stage].value += seconds
        self.batch_size.observe(size)
        self.handler_time.observe(handler_s)
        self.last_batch_s = handler_s
        if self._prediction_time:
            _update(self._prediction_time, handler_s * 1e3)

    def record(self, sample: Sample) -> None:
        """Count what the handler recorded, or warn once of why not. Never raises."""
        name, kind, unit, labels, value = sample
        try:
            number = _as_float(value)
            series = self._custom.get((name, kind, labels)) or self._admit(name, kind, unit, labels)
            _update(series, number)
        except BadMetric as reason:
            self._warn(name, str(reason))
        except (TypeError, ValueError, AttributeError):
            self._warn(name, "its name, unit or dimensions are not text")

    def take_counts(self) -> list[Count]:
        return [count for series in (*self._held, *self._custom.values()) if (count := series.take())]

    def add_counts(self, taken: list[Count]) -> None:
        for count in taken:
            key = count.name, count.labels
            with contextlib.suppress(BadMetric):  # In this process, that name is another kind of metric's.
                if key not in self._added and len(self._added) < 2 * MAX_CUSTOM_SERIES:
                    self._added[key] = self._keep(self._store.same_as(count))
                if series := self._added.get(key):
                    series.add(count)
        # The order within another process's counts is unknown, so any success among them ends the streak.
        answers = [(_status(count.labels), int(count.value)) for count in taken if count.name in _ANSWERS]
        if not any(0 < status < 400 for status, _ in answers):
            for status, number in answers:
                if status:
                    self.note_error(status, number)

    def release(self) -> None:
        for series in (*self._held, *self._custom.values()):
            self._store.release(series)

    def _hold(self, name: str, labels: Labels) -> Series:
        return self._keep(self._store.built_in(name, labels))

    def _keep(self, series: Series) -> Series:
        self._held.append(series)
        if series.family.name in _ANSWERS and 0 < _status(series.labels) < 400:
            self._of_successes.add(series)
        return series

    def _by_label(
        self, name: str, label: str, first: Iterable[object] = (), most: float = math.inf
    ) -> _ByLabel:
        return _ByLabel(lambda value: self._hold(name, (*self.labels, (label, value))), first, most)

    def _request_counters(self, version: str) -> tuple[Series, Series, Series]:
        host = self._store.hostname
        labels = (("model_name", self._spec.name), ("model_version", version), ("hostname", host))
        return (
            self._hold("ts_inference_requests_total", labels),
            self._hold("ts_inference_latency_microseconds", labels),
            self._hold("ts_queue_latency_microseconds", labels),
        )

    def _admit(self, name: str, kind: str, unit: str, labels: Labels) -> Series:
        if len(self._custom) >= MAX_CUSTOM_SERIES:
            raise BadMetric(f"the model has {MAX_CUSTOM_SERIES} series; give dimensions fewer values")
        held = self._custom[name, kind, labels] = self._store.custom(name, kind, unit, labels)
        return held

    def _warn(self, name: object, reason: str) -> None:
        if reason not in self._warned and len(self._warned) < MAX_WARNINGS:
            self._warned.add(reason)
            message = "%s: metric %r is dropped, as is any like it: %s"
            logger.warning(message, self._spec.label, str(name)[:MAX_TEXT_CHARS], reason)


def _status(labels: Labels) -> int:
    """Zero for a shadow's copy that was skipped."""
    status = dict(labels)["status"]
    return int(status) if status.isdecimal() else 0


def _as_float(value: float) -> float:
    try:
        return float(value)
    except (TypeError, ValueError, OverflowError):
        raise BadMetric("its value is not a number") from None


def _update(series: Series, value: float) -> None:
    if series.family.kind == "gauge":
        series.value = value
    elif not math.isfinite(value):
        raise BadMetric("NaN or infinity would spoil its sum for good")
    elif series.family.kind == "histogram":
        series.observe(value)
    elif value < 0:
        raise BadMetric("a counter cannot go down")
    else:
        series.value += value
