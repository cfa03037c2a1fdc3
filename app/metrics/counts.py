"""Moves counts from one of the server's processes to the one that reports them all."""

import math
from collections.abc import Iterable
from typing import NamedTuple

from app.metrics.series import Family, Kind, Labels, Series


class Count(NamedTuple):
    """What one series has gathered since it was last taken."""

    name: str
    kind: Kind
    help: str
    labels: Labels
    value: float
    buckets: list[int]


Counts = tuple[list[Count], dict[tuple[str, str], list[Count]]]  # The host's, and each model version's.


def take(held: Iterable[tuple[Family, Series]]) -> list[Count]:
    """Empties each series. A gauge becomes NaN, so that it is sent again only after it is set again."""
    counts = []
    for family, series in held:
        is_gauge = family.kind == "gauge"
        if not math.isnan(series.value) if is_gauge else series.value or any(series.counts):
            counts.append(
                Count(family.name, family.kind, family.help, series.labels, series.value, series.counts)
            )
            series.value, series.counts = math.nan if is_gauge else 0.0, [0] * len(series.counts)
    return counts


def add(count: Count, series: Series) -> None:
    series.value = count.value + (0 if count.kind == "gauge" else series.value)
    series.counts = [ours + theirs for ours, theirs in zip(series.counts, count.buckets, strict=True)]
