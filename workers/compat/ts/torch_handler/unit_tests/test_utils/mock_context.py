from pathlib import Path
from typing import Any

from ts import __version__
from ts.context import Context, RequestProcessor
from ts.metrics.metrics_store import MetricsStore
from ts.utils.util import StrPath, get_yaml_config


class MockContext(Context):
    """A context for a handler's own tests, with no server. Set `explain` to ask for explanations."""

    def __init__(
        self,
        model_pt_file: str | None = "model.pt",
        model_dir: StrPath = ".",
        model_file: str | None = "model.py",
        gpu_id: int | str | None = "0",
        model_name: str = "mnist",
        model_yaml_config_file: StrPath | None = None,
    ) -> None:
        model = {"modelName": model_name, "serializedFile": model_pt_file, "modelFile": model_file}
        config = get_yaml_config(Path(model_dir, model_yaml_config_file)) if model_yaml_config_file else {}
        super().__init__(
            model_name,
            str(model_dir),
            manifest={"model": {key: value for key, value in model.items() if value}},
            batch_size=1,
            gpu=int(gpu_id) if gpu_id is not None and _has_cuda() else None,
            mms_version=__version__,
            metrics=MetricsStore(None, model_name),
            model_yaml_config=config,
        )
        self.explain = False
        self.request_ids = {0: "mock-request"}
        self._requests: dict[int, RequestProcessor] = {}

    def _request(self, idx: int) -> RequestProcessor:
        if self.request_processor is not None:
            return self.request_processor[idx]
        return self._requests.setdefault(idx, RequestProcessor({}))  # A test's batch can be of any size.

    def get_request_header(self, idx: int, key: str) -> Any:
        if key == "explain" and self.explain:
            return "True"
        return self._request(idx).get_request_property(key)


def _has_cuda() -> bool:
    import torch

    return torch.cuda.is_available()
