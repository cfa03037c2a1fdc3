"""A metric that a handler can keep and update."""

import logging
from collections.abc import Callable, Sequence
from typing import Any

from ts.metrics.dimension import Dimension
from ts.metrics.metric_type_enum import MetricTypes

logger = logging.getLogger(__name__)

Measurement = tuple[str, str, str, tuple[tuple[str, str], ...], float]  # name, kind, unit, labels, value

_UNIT_NAMES = {
    "": "unit",
    "count": "Count",
    "percent": "Percent",
    "s": "Seconds",
    "ms": "Milliseconds",
    "B": "Bytes",
    "kB": "Kilobytes",
    "MB": "Megabytes",
    "GB": "Gigabytes",
}


class CachingMetric:
    """A value that cannot be recorded is logged and dropped: a metric never fails a prediction."""

    def __init__(
        self,
        metric_name: str,
        unit: str,
        dimension_names: Sequence[str],
        metric_type: MetricTypes,
        record: Callable[[Measurement], None],
    ) -> None:
        self.metric_name = str.__str__(metric_name)  # The text of an enum's member, not its name.
        self.unit = _UNIT_NAMES.get(unit, unit)
        self.dimension_names = list(dimension_names)
        self.metric_type = metric_type
        self._kind: str = metric_type.value
        self._record = record

    def add_or_update(self, value: float, dimension_values: Sequence[Any] = (), request_id: str = "") -> None:
        if len(dimension_values) != len(self.dimension_names):
            self._drop(f"its labels are {self.dimension_names}, but it was given {list(dimension_values)}")
        else:
            self.record(value, tuple(zip(self.dimension_names, map(str, dimension_values), strict=True)))

    def update(self, value: float, request_id: str = "", dimensions: Sequence[Dimension] = ()) -> None:
        self.add_or_update(value, [dimension.value for dimension in dimensions])

    def record(self, value: float, labels: tuple[tuple[str, str], ...]) -> None:
        try:
            number = float(value)  # Tensors and numpy scalars must not travel to the server.
        except (TypeError, ValueError):
            self._drop(f"{value!r} is not a number")
            return
        if self._kind == "counter" and not number >= 0:
            self._drop(f"a counter cannot grow by {number}")
        else:
            self._record((self.metric_name, self._kind, self.unit, labels, number))

    def _drop(self, reason: str) -> None:
        logger.warning("A value of the metric %s was dropped: %s", self.metric_name, reason)
