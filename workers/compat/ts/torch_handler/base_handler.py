"""The class that most handlers extend."""

import logging
import os
import sys
import time
from collections.abc import Callable, Sequence
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch.profiler import record_function

from ts._labels import check_labels
from ts._libraries import unsupported
from ts._optimize.layout import ChannelsLast
from ts._optimize.model import FastModel
from ts._optimize.optimizer import Optimizer, is_ours
from ts._optimize.sharing import share_weights
from ts._rows import payload
from ts.context import Context
from ts.handler_utils.timer import timed
from ts.torch_handler import _loading, _runtimes
from ts.torch_handler._loading import setup_ort_session
from ts.utils.util import PredictionException, load_label_mapping

logger = logging.getLogger(__name__)

# Handlers import these to choose between their own code paths.
PROFILER_AVAILABLE = PT2_AVAILABLE = PT230_AVAILABLE = True
XLA_AVAILABLE = IPEX_AVAILABLE = False
ONNX_AVAILABLE = find_spec("onnxruntime") is not None

_runtimes.allow_tf32()
_runtimes.register_tensorrt()


class BaseHandler:
    """Loads the archive's model, and answers a batch with `preprocess`, `inference` and `postprocess`."""

    # Defaults live on the class, because many subclasses skip `__init__` or `initialize`.
    model: Any = None
    mapping: dict[str, Any] | None = None
    device: Any = None
    map_location: Any = None
    initialized = False
    context: Any = None
    manifest: Any = None
    model_pt_path: str | None = None
    model_yaml_config: Any = None
    explain = False
    target = 0
    _trust_pickle = False
    _try_channels_last = False
    _fast_paths = Optimizer("off", "cpu")
    _layout = ChannelsLast(_fast_paths, None)
    _fast_model: Any = None
    _fixed_shapes = True  # Whether the shapes of the model's inputs decide all its work, as a graph needs.
    _has_row_for_each_request = False

    def __init__(self) -> None:
        self.profiler_args: dict[str, Any] = {}

    def initialize(self, context: Any) -> None:
        if os.getenv("TS_IPEX_ENABLE", "").lower() == "true":
            raise unsupported("IPEX", "TS_IPEX_ENABLE")
        properties = context.system_properties
        self.manifest = context.manifest
        self.model_yaml_config = config = getattr(context, "model_yaml_config", None) or {}
        self._trust_pickle = properties.get("trust_pickle", config.get("trustPickle")) is True
        self._try_channels_last = config.get("channelsLast") is True
        self.device = _device(properties)
        self.map_location = self.device.type
        self._fast_paths = optimizer = Optimizer.of(context)

        model_dir = str(properties["model_dir"])
        self.model = self._load_model(model_dir, (self.manifest or {}).get("model", {}))
        share_weights(self.model, context)
        options = _runtimes.compile_options(config.get("pt2"))
        if options is not None and isinstance(self.model, torch.nn.Module):
            self.model = _runtimes.compiled(self.model, options)
        elif is_ours(type(self)) and optimizer.level != "off":
            tries_layout = optimizer.on_cuda or optimizer.level == "fast"
            self._fast_model = FastModel(
                optimizer,
                self.model,
                splits=self._has_row_for_each_request,
                private=True,
                channels_last=tries_layout and config.get("channelsLast") is not False,
                graphs=self._fixed_shapes,
            )
        self.mapping = load_label_mapping(Path(model_dir, "index_to_name.json"))
        self.initialized = True

    def _check_labels(self, sample: Callable[[], Sequence[torch.Tensor]]) -> None:
        """Fail a classifier's load if its scores for these inputs have a class with no label."""
        steps = self.initialize, self.handle, self.preprocess, self.inference, self.postprocess
        if self.mapping is None or not all(map(is_ours, steps)):  # A subclass may read them in its own way.
            return
        model = getattr(self.model, "_orig_mod", self.model)  # The sample is not worth compiling for.
        run = model if callable(model) else partial(_loading.run_ort_session, model)
        try:
            with torch.no_grad():
                _, classes = run(*(each.to(self.device) for each in sample())).shape
        except Exception as error:  # It may take only other inputs, such as a batch of a fixed size.
            logger.info("The labels are not checked, since the model refused a sample: %s", error)
        else:
            check_labels([self.mapping.get(str(number)) for number in range(classes)], "index_to_name.json")

    def _load_model(self, model_dir: str, files: dict[str, Any]) -> Any:
        weights, model_file = files.get("serializedFile"), files.get("modelFile")
        if not (weights or model_file):
            raise ValueError("There is no model to load: pack one with --serialized-file or --model-file")
        self.model_pt_path = os.path.join(model_dir, weights) if weights else None
        path = Path(self.model_pt_path or "")
        if weights and not path.exists():
            raise FileNotFoundError(f"The manifest names the weights {weights}, which the archive lacks")

        if model_file:
            model = self._load_pickled_model(model_dir, model_file, self.model_pt_path)
            model.to(self.device)
        elif path.suffix == ".onnx":
            session = setup_ort_session(str(path), self.device)
            if reason := _loading.why_on_the_cpu(session, self.get_device()):
                self._fast_paths.drop("the GPU", reason)
            return session
        elif path.suffix in (".pt2", ".so"):
            return self._load_torch_export_aot_compile(str(path))
        else:
            model = self._load_torchscript_model(str(path))
        model.eval()
        return model

    def _load_pickled_model(self, model_dir: str, model_file: str, model_pt_path: str | None) -> Any:
        """The model file's class, with the weights if there are any."""
        module = _loading.import_model_file(str(model_dir), model_file)
        saved = self._load_checkpoint(model_pt_path, module) if model_pt_path else None
        if isinstance(saved, torch.nn.Module):
            return saved
        model = _loading.choose_model_class(module, (self.model_yaml_config or {}).get("modelClass"))()
        if saved is not None:
            model.load_state_dict(_loading.state_dict_in(saved))
        return model

    def _load_torchscript_model(self, model_pt_path: str) -> Any:
        model = self._load_checkpoint(model_pt_path)
        if not isinstance(model, torch.nn.Module):
            raise ValueError(
                f"{Path(model_pt_path).name} holds weights but no model. "
                "Pack the model's class too, with --model-file."
            )
        return model

    def _load_torch_export_aot_compile(self, model_so_path: str) -> Any:
        return _loading.load_exported(Path(model_so_path), self.get_device())

    def _load_checkpoint(self, path: str, model_module: Any = None) -> Any:
        if _loading.is_torchscript(Path(path)):
            return torch.jit.load(path, map_location=self.device)  # type: ignore[no-untyped-call]
        homes = [model_module, sys.modules.get(type(self).__module__)]
        return _loading.load_checkpoint(Path(path), self.device, trust_pickle=self._trust_pickle, homes=homes)

    def get_device(self) -> torch.device:
        return torch.device(self.device or "cpu")

    @timed
    def preprocess(self, data: Any) -> Any:
        if isinstance(data, list) and data and isinstance(data[0], dict):
            raise TypeError(
                "BaseHandler cannot make a tensor of requests as they arrive. "
                "Override preprocess, or set an envelope such as body or json."
            )
        return torch.as_tensor(data, device=self.device)

    @timed
    def inference(self, data: Any, *args: Any, **kwargs: Any) -> Any:
        if hasattr(data, "to"):
            data = data.to(self.device)
        if not callable(self.model) and hasattr(self.model, "get_inputs"):
            return _loading.run_ort_session(self.model, data, *args, **kwargs)
        if self._try_channels_last:  # Only a real batch shows what this model's input looks like.
            self._try_channels_last = False
            self._adopt_channels_last(lambda: self.model(_copy(data), *args, **kwargs))
        with torch.inference_mode():
            return self._layout.run(lambda: (self._fast_model or self.model)(data, *args, **kwargs))

    def _adopt_channels_last(self, run: Callable[[], Any]) -> None:
        self._layout = ChannelsLast(self._fast_paths, self.model)
        self._layout.adopt(run)

    @timed
    def postprocess(self, data: Any) -> Any:
        return data.tolist()

    def handle(self, data: Any, context: Any) -> Any:
        started = time.perf_counter()
        self.context = context
        if self._is_describe():
            output = [self.describe_handle()]
        elif self._is_explain():
            output = self.explain_handle(self.preprocess(data), data)
        elif os.environ.get("ENABLE_TORCH_PROFILER", "").lower() not in ("", "0", "false"):
            output, _ = self._infer_with_profiler(data)
        else:
            output = data
            for stage in "preprocess", "inference", "postprocess":
                if isinstance(context, Context):  # A test may pass anything.
                    context.begin_stage(stage)
                output = getattr(self, stage)(output)
        if getattr(context, "metrics", None) is not None:
            context.metrics.add_time("HandlerTime", round((time.perf_counter() - started) * 1000, 2))
        return output

    def _infer_with_profiler(self, data: Any) -> tuple[Any, Any]:
        name = getattr(self.context, "model_name", "model")
        with _runtimes.profiling(name, getattr(self, "profiler_args", {})) as profile:
            for step in "preprocess", "inference", "postprocess":
                with record_function(step):
                    data = getattr(self, step)(data)
        return data, profile

    def _is_describe(self) -> bool:
        return self._asked_to("describe")

    def _is_explain(self) -> bool:
        self.explain = self._asked_to("explain")
        return self.explain

    def _asked_to(self, header: str) -> bool:
        return self.context is not None and self.context.get_request_header(0, header) == "True"

    def describe_handle(self) -> Any:
        """Override it to add to `GET /models/{name}?customized=true`."""
        return None

    def explain_handle(self, data_preprocess: Any, raw_data: Any) -> Any:
        """Call the subclass's `get_insights(preprocessed, input, target)`, reading the first row."""
        get_insights = getattr(self, "get_insights", None)
        if get_insights is None:
            raise PredictionException(
                "This model gives no explanations: its handler has no get_insights", 501
            )
        row = raw_data[0] if isinstance(raw_data, list) and isinstance(raw_data[0], dict) else {}
        target = row.get("target") or 0
        others = [each for each in raw_data if isinstance(each, dict) and "target" in each] if row else []
        if any((each["target"] or 0) != target for each in others):
            raise PredictionException("The instances of one explanation must all have the same target", 400)
        with torch.enable_grad():
            return get_insights(data_preprocess, payload(row), target)


def _device(properties: dict[str, Any]) -> torch.device:
    """The server's choice. A context that a test made has only `gpu_id`."""
    if properties.get("device"):
        return torch.device(properties["device"])
    if properties.get("gpu_id") is not None and torch.cuda.is_available():
        return torch.device("cuda", int(properties["gpu_id"]))
    return torch.device("cpu")


def _copy(data: Any) -> Any:
    """A model may change its input in place."""
    return data.clone() if isinstance(data, torch.Tensor) else data
