"""Running totals for each model version, from which the console and `relight bench` derive rates."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from app.metrics.series import Family, Series

TOTALLED = {
    "relight_requests_total",
    "relight_response_seconds",
    "relight_queue_wait_seconds",
    "relight_batch_size",
    "relight_stage_seconds_total",
    "relight_shadow_requests_total",
}

Totals = dict[str, Any]


def totals_of(families: Iterable[Family]) -> defaultdict[tuple[str, str], Totals]:
    """By name and version. A version that has no series yet has zeros."""
    found: defaultdict[tuple[str, str], Totals] = defaultdict(_zeros)
    for family in families:
        for series in family.series.values():
            labels = dict(series.labels)
            _add(found[labels["model_name"], labels["model_version"]], family.name, labels, series)
    return found


def _zeros() -> Totals:
    numbers = ("requests", "errors", "rejected", "latency_s", "queue_s", "batches", "batched_requests")
    return {**dict.fromkeys(numbers, 0), "latency_counts": [], "stages": {}, "copies": {}}


def _add(totals: Totals, name: str, labels: dict[str, str], series: Series) -> None:
    match name:
        case "relight_requests_total":
            totals["requests"] += series.value
            if (status := int(labels["status"])) >= 400:
                totals["errors" if status >= 500 else "rejected"] += series.value
        case "relight_response_seconds":
            totals.update(latency_s=series.value, latency_counts=series.counts)
        case "relight_queue_wait_seconds":
            totals["queue_s"] = series.value
        case "relight_batch_size":
            totals.update(batches=sum(series.counts), batched_requests=series.value)
        case "relight_stage_seconds_total":
            totals["stages"][labels.get("stage", "")] = series.value
        case "relight_shadow_requests_total":
            totals["copies"][labels["status"]] = series.value
