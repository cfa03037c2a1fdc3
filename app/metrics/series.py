"""Time series, and Prometheus's text format (0.0.4).

prometheus_client is not used: it appends `_total` to counters, which TorchServe's dashboards
do not expect, and takes a lock for each update.
"""

import math
import re
from bisect import bisect_left
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

Kind = Literal["counter", "gauge", "histogram"]
Labels = tuple[tuple[str, str], ...]

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
DEFAULT_BUCKETS = (0.005, 0.01, 0.025, 0.05, 0.075, 0.1, 0.25, 0.5, 0.75, 1, 2.5, 5, 7.5, 10)


class Count(NamedTuple):
    """What one series has gathered since it was last taken, on its way to the process that reports it."""

    name: str
    kind: Kind
    help: str
    labels: Labels
    value: float
    buckets: list[int]


@dataclass(slots=True, eq=False)
class Series:
    """One metric with one set of labels."""

    family: "Family"
    labels: Labels
    value: float = 0.0  # Of a histogram, the sum.
    counts: list[int] = field(default_factory=list)  # One for each bucket, then the rest. Not cumulative.
    holders: int = 0

    def observe(self, value: float) -> None:
        self.counts[bisect_left(self.family.buckets, value)] += 1
        self.value += value

    def take(self) -> Count | None:
        """Empty it. A gauge becomes NaN, so that it is sent again only after it is set again."""
        family, is_gauge = self.family, self.family.kind == "gauge"
        if math.isnan(self.value) if is_gauge else not (self.value or any(self.counts)):
            return None
        count = Count(family.name, family.kind, family.help, self.labels, self.value, self.counts)
        self.value, self.counts = math.nan if is_gauge else 0.0, [0] * len(self.counts)
        return count

    def add(self, count: Count) -> None:
        self.value = count.value + (0 if count.kind == "gauge" else self.value)
        self.counts = [ours + theirs for ours, theirs in zip(self.counts, count.buckets, strict=True)]


@dataclass(slots=True, eq=False)
class Family:
    """The series that share a name. Models can share a series too, so each counts its holders."""

    name: str
    kind: Kind
    help: str
    buckets: tuple[float, ...] = DEFAULT_BUCKETS
    series: dict[frozenset[tuple[str, str]], Series] = field(default_factory=dict)

    @property
    def sample_names(self) -> set[str]:
        suffixes = ("", "_bucket", "_sum", "_count") if self.kind == "histogram" else ("",)
        return {self.name + suffix for suffix in suffixes}

    def hold(self, labels: Labels) -> Series:
        """The series with these labels, kept until every holder has released it."""
        # To Prometheus, neither the order of labels nor an empty one makes a different series.
        labels = tuple(label for label in labels if label[1])
        series = self.series.get(key := frozenset(labels))
        if series is None:
            series = self.series[key] = Series(self, labels)
            if self.kind == "histogram":
                series.counts = [0] * (len(self.buckets) + 1)
        series.holders += 1
        return series

    def copy(self) -> "Family":
        copy = replace(self, series={})
        for key, series in self.series.items():
            copy.series[key] = Series(copy, series.labels, series.value, series.counts.copy())
        return copy


def legal_name(text: str) -> str:
    """The nearest name that a metric or a label may have."""
    name = re.sub(r"[^A-Za-z0-9_]", "_", text)
    name = re.sub(r"^__+", "_", name)  # Prometheus keeps these for itself.
    return name if re.match(r"[A-Za-z_]", name) else f"_{name}"


def exposition(families: Iterable[Family]) -> bytes:
    lines = (line for family in families if family.series for line in _lines(family))
    return "".join(lines).encode(errors="replace")


def _lines(family: Family) -> Iterator[str]:
    name = family.name
    yield f"# HELP {name} {_escape(family.help)}\n# TYPE {name} {family.kind}\n"
    for series in family.series.values():
        labels = ",".join(_label(*label) for label in series.labels)
        if family.kind != "histogram":
            yield f"{name}{{{labels}}} {_number(series.value)}\n"
            continue
        total = 0
        for bound, count in zip((*family.buckets, math.inf), series.counts, strict=True):
            total += count
            yield f'{name}_bucket{{{labels}{"," if labels else ""}le="{_number(bound)}"}} {total}\n'
        yield f"{name}_count{{{labels}}} {total}\n{name}_sum{{{labels}}} {_number(series.value)}\n"


def _label(name: str, value: str) -> str:
    quoted = _escape(value).replace('"', '\\"')
    return f'{name}="{quoted}"'


def _escape(text: str) -> str:
    return text.replace("\\", "\\\\").replace("\n", "\\n")


def _number(value: float) -> str:
    text = repr(float(value))
    return {"inf": "+Inf", "-inf": "-Inf", "nan": "NaN"}.get(text, text)
