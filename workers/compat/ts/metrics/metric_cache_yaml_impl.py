from ts.metrics.recorder import MetricsRecorder
from ts.utils.util import StrPath


class MetricsCacheYamlImpl(MetricsRecorder):
    """The name under which scripts and unit tests build a `context.metrics` from a metrics file."""

    def __init__(self, config_file_path: StrPath) -> None:
        super().__init__(model_name="")
        self.config_file_path = config_file_path

    def initialize_cache(self) -> None:
        self._declare(self.config_file_path)
