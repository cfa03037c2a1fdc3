from dataclasses import dataclass

from ts.metrics.dimension import Dimension


@dataclass
class Metric:
    """One recorded value, as a unit test finds it in `MetricsStore.store`."""

    name: str
    value: float
    unit: str
    dimensions: list[Dimension]

    def __str__(self) -> str:
        return f"{self.name}.{self.unit}:{self.value}|#{','.join(map(str, self.dimensions))}"
