"""The settings of torch that archives rely on `BaseHandler` for: TensorRT, TF32, compiling and profiling."""

import importlib
import logging
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import profiler

from ts._libraries import unsupported
from ts.utils.util import check_valid_pt2_backend

logger = logging.getLogger(__name__)

_profiler_in_use = threading.Lock()  # torch has one profiler for the whole process.


def register_tensorrt() -> None:
    """A Torch-TensorRT file loads only after this import, and a built-in handler has no code to make it."""
    try:
        if find_spec("torch_tensorrt") is not None:
            importlib.import_module("torch_tensorrt")
    except Exception as error:  # Its native libraries may be missing, which other models need not mind.
        logger.warning(
            "torch_tensorrt is installed, but cannot be imported: %s: %s", type(error).__name__, error
        )


def allow_tf32() -> None:
    """As TorchServe does on Ampere and later. The handler's own code comes after, and may undo it."""
    # Any other thread is in the server's process, which must not start CUDA and runs nothing on it.
    own_process = threading.current_thread() is threading.main_thread()
    if own_process and torch.cuda.is_available() and torch.cuda.get_device_capability() >= (8, 0):
        torch.set_float32_matmul_precision("high")
        logger.info("float32 matrices are multiplied in TF32, as in TorchServe")


def compile_options(pt2: Any) -> dict[str, Any] | None:
    """The arguments for `torch.compile` in model-config.yaml's `pt2`, or None for no compiling."""
    if not pt2:
        return None
    if isinstance(pt2, str):
        return {"backend": pt2}
    if not isinstance(pt2, dict) or not isinstance(pt2.get("compile", {}), dict):
        raise ValueError(f"pt2 in model-config.yaml must look like `compile: {{enable: true}}`, not {pt2!r}")
    if "compile" in pt2:
        options = dict(pt2["compile"])
        return options if options.pop("enable", False) else None
    return None if "export" in pt2 else dict(pt2)


def compiled(model: Any, options: dict[str, Any]) -> Any:
    backend = options.get("backend", "inductor")
    if backend == "ipex":
        raise unsupported("IPEX", "The pt2 backend ipex")
    if not check_valid_pt2_backend(backend):
        # Archives name backends that torch has since dropped, and TorchServe still serves them.
        logger.warning("The model runs without torch.compile")
        return model
    return torch.compile(model, **options)


@contextmanager
def profiling(model_name: str, arguments: dict[str, Any]) -> Iterator[profiler.profile | None]:
    """Write a trace of the block and log its summary. While another worker is profiling, do neither."""
    if not _profiler_in_use.acquire(blocking=False):
        yield None
        return
    try:
        folder = Path(tempfile.gettempdir(), "pytorch_profiler", model_name)
        defaults = {"record_shapes": True, "on_trace_ready": profiler.tensorboard_trace_handler(str(folder))}
        with profiler.profile(**defaults | arguments) as profile:
            yield profile
        logger.info("Profile of %s:\n%s", model_name, profile.key_averages().table("cpu_time_total", 10))
    finally:
        _profiler_in_use.release()
