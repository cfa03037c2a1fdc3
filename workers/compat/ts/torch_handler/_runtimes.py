"""What TorchServe's `base_handler` does to torch as it is imported, on which archives have come to rely."""

import importlib
import logging
import threading
from importlib.util import find_spec

import torch

logger = logging.getLogger(__name__)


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
    """On Ampere and later. It comes before the handler's own code, which may therefore undo it."""
    # Any other thread is in the server's process, which must not start CUDA and runs nothing on it.
    own_process = threading.current_thread() is threading.main_thread()
    if own_process and torch.cuda.is_available() and torch.cuda.get_device_capability() >= (8, 0):
        torch.set_float32_matmul_precision("high")
        logger.info("float32 matrices are multiplied in TF32, as in TorchServe")
