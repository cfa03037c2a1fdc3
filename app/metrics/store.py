"""Every family of series, and the rules for which names and labels get in."""

import socket
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple, get_args

from app.metrics import catalog
from app.metrics.declared import Declaration, Declared
from app.metrics.series import Count, Family, Kind, Labels, Series, legal_name

MAX_LABELS = 32
MAX_TEXT_CHARS = 256  # Of a name, a unit or a label's value.

_KINDS: dict[str, Kind] = {kind: kind for kind in get_args(Kind)}


class Reading(NamedTuple):
    """The value of a built-in gauge that is read when somebody asks."""

    name: str
    labels: Labels
    value: float


class BadMetric(Exception):
    """Why a handler's metric is left out, as a clause."""


class Store:
    def __init__(self, declared: Declared, *, auto_detect: bool) -> None:
        self.hostname = socket.gethostname()
        self.host_labels: Labels = (("Level", "Host"), ("Hostname", self.hostname))
        self._declared = declared
        self._auto_detect = auto_detect
        self._families = {
            name: Family(name, kind, help_text, catalog.BUCKETS.get(name, catalog.SECONDS))
            for name, (kind, help_text) in catalog.BUILT_IN.items()
        }
        self._taken = {name for family in self._families.values() for name in family.sample_names}

    def built_in(self, name: str, labels: Labels) -> Series:
        return self._families[name].hold(self._relabel(name, labels))

    def custom(self, name: str, kind: str, unit: str, labels: Labels) -> Series:
        """Hold the series for something a model recorded. Raises BadMetric."""
        if len(labels) > MAX_LABELS:
            raise BadMetric(f"it has more than {MAX_LABELS} dimensions")
        if any(len(text) > MAX_TEXT_CHARS for pair in ((name, unit), *labels) for text in pair):
            raise BadMetric(f"its name, unit or a dimension is over {MAX_TEXT_CHARS} characters")
        declaration = self._declared.model.get(name) or self._detect(kind, unit)
        named = _legal_labels(declaration.relabel(labels))
        family = self._custom_family(legal_name(name), declaration)
        if family.kind == "histogram" and "le" in named:
            named["le_"] = named.pop("le")  # The buckets need that name.
        named.setdefault("Hostname", self.hostname)
        return family.hold(tuple(named.items()))

    def same_as(self, count: Count) -> Series:
        """Hold the series that another process counted this in. Raises BadMetric."""
        if count.name in catalog.BUILT_IN:
            return self._families[count.name].hold(count.labels)
        family = self._custom_family(count.name, Declaration(count.kind))
        family.help = count.help
        return family.hold(count.labels)

    def release(self, series: Series) -> None:
        family = series.family
        series.holders -= 1
        if not series.holders:
            del family.series[frozenset(series.labels)]
        if not family.series and family.name not in catalog.BUILT_IN:
            del self._families[family.name]
            self._taken -= family.sample_names

    def snapshot(self, readings: Iterable[Reading], wanted: set[str]) -> list[Family]:
        """A copy that another thread can read: of the `wanted` names, or with none, of everything."""
        copies = {
            name: family.copy()
            for name, family in self._families.items()
            if self._exported(name) and (not wanted or wanted & family.sample_names)
        }
        for name, labels, value in readings:
            if name in copies:
                copies[name].hold(self._relabel(name, labels)).value = value
        return list(copies.values())

    def totals(self) -> defaultdict[tuple[str, str], dict[str, Any]]:
        """Of each model version, for the console and `relight bench` to derive rates from."""
        found: defaultdict[tuple[str, str], dict[str, Any]] = defaultdict(_zeros)

        def each(name: str) -> Iterator[tuple[dict[str, Any], dict[str, str], Series]]:
            for series in self._families[name].series.values():
                labels = dict(series.labels)
                yield found[labels["model_name"], labels["model_version"]], labels, series

        for totals, labels, series in each("relight_requests_total"):
            totals["requests"] += series.value
            if (status := int(labels["status"])) >= 400:
                totals["errors" if status >= 500 else "rejected"] += series.value
        for totals, _, series in each("relight_response_seconds"):
            totals.update(latency_s=series.value, latency_counts=series.counts.copy())
        for totals, _, series in each("relight_queue_wait_seconds"):
            totals["queue_s"] = series.value
        for totals, _, series in each("relight_batch_size"):
            totals.update(batches=sum(series.counts), batched_requests=series.value)
        for totals, labels, series in each("relight_stage_seconds_total"):
            totals["stages"][labels.get("stage", "")] = series.value
        for totals, labels, series in each("relight_shadow_requests_total"):
            totals["copies"][labels["status"]] = series.value
        for totals, labels, series in each("relight_shadow_response_seconds"):
            if labels["side"] == "shadow":
                totals.update(copy_latency_s=series.value, copy_latency_counts=series.counts.copy())
        return found

    def _exported(self, name: str) -> bool:
        return name in self._declared.server or name not in catalog.TORCHSERVE

    def _relabel(self, name: str, labels: Labels) -> Labels:
        declaration = self._declared.server.get(name) if name in catalog.TORCHSERVE else None
        return tuple(_legal_labels(declaration.relabel(labels)).items()) if declaration else labels

    def _detect(self, kind: str, unit: str) -> Declaration:
        if not self._auto_detect:
            raise BadMetric("metrics_config does not declare it and model_metrics_auto_detect is off")
        if kind not in _KINDS:
            raise BadMetric("it is not a counter, a gauge or a histogram")
        return Declaration(_KINDS[kind], unit)

    def _custom_family(self, name: str, declaration: Declaration) -> Family:
        if name in catalog.BUILT_IN:
            raise BadMetric("the server has a metric of that name")
        if name == "_" and declaration.kind == "histogram":
            raise BadMetric("its series would begin with __, which Prometheus keeps for itself")
        if family := self._families.get(name):
            if family.kind != declaration.kind:
                raise BadMetric(f"it is a {declaration.kind}, and a {family.kind} already has that name")
            return family
        unit = declaration.unit.strip()
        family = Family(name, declaration.kind, f"Recorded for a model{f', in {unit}' if unit else ''}.")
        if clash := family.sample_names & self._taken:
            raise BadMetric(f"another metric already writes {min(clash)}")
        self._families[name] = family
        self._taken |= family.sample_names
        return family


def _legal_labels(labels: Labels) -> dict[str, str]:
    # Lone surrogates go now: two values that are written alike must be one series.
    return {legal_name(name): value.encode(errors="replace").decode() for name, value in labels}


def _zeros() -> dict[str, Any]:
    numbers = ("requests", "errors", "rejected", "latency_s", "queue_s", "batches", "batched_requests")
    of_copies = {"copies": {}, "copy_latency_s": 0, "copy_latency_counts": []}
    return {**dict.fromkeys(numbers, 0), "latency_counts": [], "stages": {}, **of_copies}
