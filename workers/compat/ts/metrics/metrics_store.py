from typing import Any

from ts.metrics.caching_metric import Measurement
from ts.metrics.dimension import Dimension
from ts.metrics.metric import Metric
from ts.metrics.recorder import MetricsRecorder


class MetricsStore(MetricsRecorder):
    """`context.metrics` for a handler's unit tests: every value stays in `store`."""

    def __init__(self, request_ids: Any, model_name: str) -> None:
        super().__init__(model_name)
        self.request_ids = request_ids
        self.store: list[Metric] = []

    def _keep(self, measurement: Measurement) -> None:
        name, _, unit, labels, value = measurement
        self.store.append(Metric(name, value, unit, [Dimension(*label) for label in labels]))
