"""`context.metrics`: holds what a handler records until the server collects it."""

from collections import deque
from collections.abc import Sequence
from typing import Any

from ts.metrics.caching_metric import CachingMetric, Measurement
from ts.metrics.dimension import Dimension
from ts.metrics.metric_cache_errors import (
    MetricsCacheIOError,
    MetricsCacheKeyError,
    MetricsCacheTypeError,
    MetricsCacheValueError,
)
from ts.metrics.metric_type_enum import MetricTypes
from ts.utils.util import StrPath, get_yaml_config

MAX_WAITING_SAMPLES = 10_000  # Between two collections; beyond it the oldest go.
MAX_METRICS = 10_000  # Remembered for `get_metric`; later ones are still recorded.

Dimensions = Sequence[Dimension] | None


class MetricsRecorder:
    """Safe to call from a handler's own threads. `idx` is accepted and unused: no label names a request."""

    def __init__(self, model_name: str, config_file_path: StrPath | None = None) -> None:
        self.model_name = model_name
        self._measurements: deque[Measurement] = deque(maxlen=MAX_WAITING_SAMPLES)
        self._metrics: dict[tuple[str, MetricTypes], CachingMetric] = {}
        for name in "HandlerTime", "PredictionTime":
            self.add_metric_to_cache(name, "ms", ["ModelName", "Level"], MetricTypes.GAUGE)
        if config_file_path is not None:
            self._declare(config_file_path)

    def _declare(self, path: StrPath) -> None:
        """Let `get_metric` find the `model_metrics` of a `metrics_config` file."""
        try:
            declared = get_yaml_config(path).get("model_metrics") or {}
        except OSError as error:
            raise MetricsCacheIOError(f"Cannot read the metrics file: {error}") from error
        for kind in MetricTypes:
            for entry in declared.get(kind.value) or ():
                unit, names = entry.get("unit") or "", entry.get("dimensions") or ()
                self.add_metric_to_cache(entry["name"], unit, names, kind)

    def drain(self) -> list[Measurement]:
        """Take everything recorded since the last call."""
        measurements = self._measurements
        return [measurements.popleft() for _ in range(len(measurements))] if measurements else []

    def _keep(self, measurement: Measurement) -> None:
        self._measurements.append(measurement)

    def add_metric_to_cache(
        self,
        metric_name: str,
        unit: str,
        dimension_names: Sequence[str] | None = None,
        metric_type: MetricTypes = MetricTypes.COUNTER,
    ) -> CachingMetric:
        if not (isinstance(metric_name, str) and isinstance(unit, str)):
            raise MetricsCacheTypeError(
                f"A metric's name and unit are text, not {metric_name!r} and {unit!r}"
            )
        if not isinstance(metric_type, MetricTypes):
            raise MetricsCacheTypeError(
                f"The type of {metric_name} is {metric_type!r}, not one of MetricTypes"
            )
        metric = CachingMetric(metric_name, unit, dimension_names or (), metric_type, self._keep)
        if len(self._metrics) < MAX_METRICS:
            self._metrics[metric_name, metric_type] = metric
        return metric

    def get_metric(self, metric_name: str, metric_type: MetricTypes = MetricTypes.COUNTER) -> CachingMetric:
        try:
            return self._metrics[metric_name, metric_type]
        except KeyError:
            raise MetricsCacheKeyError(f"{metric_name} has not been added as a {metric_type}") from None

    def add_metric(
        self,
        name: str,
        value: float,
        unit: str,
        idx: Any = None,
        dimensions: Dimensions = None,
        metric_type: MetricTypes = MetricTypes.COUNTER,
    ) -> None:
        self._add(name, value, unit, metric_type, dimensions, ModelName=self.model_name, Level="Model")

    def add_counter(self, name: str, value: float, idx: Any = None, dimensions: Dimensions = None) -> None:
        self.add_metric(name, value, "count", idx, dimensions)

    def add_time(
        self,
        name: str,
        value: float,
        idx: Any = None,
        unit: str = "ms",
        dimensions: Dimensions = None,
        metric_type: MetricTypes = MetricTypes.GAUGE,
    ) -> None:
        _check_unit(name, unit, ("ms", "s"))
        self.add_metric(name, value, unit, idx, dimensions, metric_type)

    def add_size(
        self,
        name: str,
        value: float,
        idx: Any = None,
        unit: str = "MB",
        dimensions: Dimensions = None,
        metric_type: MetricTypes = MetricTypes.GAUGE,
    ) -> None:
        _check_unit(name, unit, ("B", "kB", "MB", "GB"))
        self.add_metric(name, value, unit, idx, dimensions, metric_type)

    def add_percent(
        self,
        name: str,
        value: float,
        idx: Any = None,
        dimensions: Dimensions = None,
        metric_type: MetricTypes = MetricTypes.GAUGE,
    ) -> None:
        self.add_metric(name, value, "percent", idx, dimensions, metric_type)

    def add_error(self, name: str, value: float, dimensions: Dimensions = None) -> None:
        self._add(name, value, "", MetricTypes.COUNTER, dimensions, Level="Error")

    def _add(
        self, name: str, value: float, unit: str, kind: MetricTypes, dimensions: Dimensions, **defaults: str
    ) -> None:
        labels = defaults
        if dimensions:
            labels = {dimension.name: str(dimension.value) for dimension in dimensions}
            labels |= {label: default for label, default in defaults.items() if label not in labels}
        metric = self._metrics.get((name, kind)) or self.add_metric_to_cache(name, unit, list(labels), kind)
        metric.record(value, tuple(labels.items()))


def _check_unit(name: str, unit: str, allowed: tuple[str, ...]) -> None:
    if unit not in allowed:
        raise MetricsCacheValueError(f"The unit of {name} is {unit!r}; use one of {', '.join(allowed)}")
