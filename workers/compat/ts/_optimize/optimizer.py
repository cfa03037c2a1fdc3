"""What one worker may do for speed, and its record of what is in use."""

import logging
import sys
import threading
from collections.abc import Callable
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from ts._optimize.engines.cache import Cache

if TYPE_CHECKING:
    import torch

logger = logging.getLogger(__name__)

PINNED, MODEL_PATHS = "pinned copies", "fast paths for the model"
# Why a path is not in use yet.
PREPARING = "it is being prepared in the background"
COLLECTING = "it is waiting for requests to be calibrated on"
ON_TRIAL = "it is on trial, on inputs that it was not calibrated on"
COPIES_BASE = "it would copy the weights that adapters on this base share; share_weights = false allows that"
MAX_REASON_CHARS = 300
OUR_HANDLERS = ("ts.torch_handler.", "workers.hub.")  # The modules of the built-in and hub handlers.


class Unsafe(Exception):
    """Says, in words for the log, why a model cannot have a fast path."""


def is_ours(code: Any) -> bool:
    """Whether a class or a method belongs to a built-in or hub handler, whose habits we know."""
    return str(getattr(code, "__module__", "")).startswith(OUR_HANDLERS)


def in_words(cause: str | Exception) -> str:
    if isinstance(cause, Exception) and not isinstance(cause, Unsafe):
        # TorchScript puts its source first, and CUDA puts advice last.
        lines = str(cause).rpartition("RuntimeError: ")[2].strip().splitlines()
        cause = ": ".join([type(cause).__name__, *lines[:1]])
    return str(cause)[:MAX_REASON_CHARS]


class Optimizer:
    """There is one for each context. `level` is off, exact or fast."""

    def __init__(self, level: str, device: str) -> None:
        self.level = level
        self.device = device
        self.unshared_weights = False  # It would share them if the model had several workers.
        self.has_siblings = False  # The model has several workers, which share its weights.
        self.shares_base = False  # The model is an adapter, and others may have the weights of its base.
        self.gains: dict[str, float] = {}  # How many times as fast a path was measured to make the model.
        self.engine_bytes = 0  # The memory that engines have added since the load.
        self.ended = threading.Event()  # Set once the worker has ended.
        # The server sets these.
        self.engine_cache: Cache | None = None
        self.mapped_files: Callable[[], list[range]] = list
        self.release_memory: Callable[[list[int]], None] = lambda addresses: None
        self.mark_expendable: Callable[[int], None] = lambda pid: None
        self.available_memory: Callable[[], int] = lambda: sys.maxsize
        self.after_load: Callable[[Callable[[], object]], object] = lambda start: start()
        self._paths: dict[str, str] = {}  # Why each is not in use, or nothing if it is.
        self.changed = True  # Since `news` was last called.

    @classmethod
    def of(cls, context: Any) -> "Optimizer":
        if not isinstance(found := getattr(context, "_optimizer", None), cls):
            properties = context.system_properties
            found = cls(properties.get("optimize", "exact"), properties.get("device") or "cpu")
            context._optimizer = found
        return found

    @property
    def on_cuda(self) -> bool:
        """Whether the fast paths for NVIDIA's GPUs apply."""
        return self.level != "off" and self.device.startswith("cuda")

    def can_convert(self, path: str, library: str) -> bool:
        """Whether the model may have an engine that needs this library."""
        if self.level == "off" or self.device != "cpu" or self.engine_cache is None:
            return False
        if find_spec(library) is None:
            self.leave_out(path, f"{library} is not installed")
            return False
        return True

    def prepare_device(self) -> None:
        """cuDNN's attention builds a plan for each new shape, which takes far longer than it saves."""
        if self.on_cuda:
            import torch

            torch.backends.cuda.enable_cudnn_sdp(False)
            self.use("attention without per-shape plans")

    def to_device(self, tensor: "torch.Tensor") -> "torch.Tensor":
        """From pinned memory a copy runs while Python goes on."""
        if self.on_cuda and tensor.device.type == "cpu" and not self._paths.get(PINNED):
            try:
                pinned = tensor.pin_memory()
            except RuntimeError as error:
                self.drop(PINNED, error)
            else:
                self.use(PINNED)
                return pinned.to(self.device, non_blocking=True)
        return tensor.to(self.device)

    # The record.

    def use(self, path: str) -> None:
        if self._paths.get(path) != "":
            self._paths[path], self.changed = "", True
            logger.info("Using %s", path)

    def leave_out(self, path: str, reason: str) -> None:
        """As `drop`, where nothing has gone wrong."""
        self._paths[path], self.changed = reason, True

    def drop(self, path: str, cause: str | Exception) -> None:
        if self._paths.get(path) != (reason := in_words(cause)):
            self._paths[path], self.changed = reason, True
            logger.warning("Running without %s: %s", path, reason)

    def news(self) -> dict[str, Any]:
        """The record as fields of the model's description, or nothing if it is as when last asked."""
        if not self.changed:
            return {}
        self.changed = False
        paths = self._paths.copy()  # Another thread may be adding to it.
        in_use = [path for path, reason in paths.items() if not reason]
        not_in_use = {path: reason for path, reason in paths.items() if reason}
        record: dict[str, Any] = {"level": self.level, "inUse": in_use, "notInUse": not_in_use}
        if gains := {path: round(self.gains[path], 2) for path in in_use if path in self.gains}:
            record["gains"] = gains
        return {
            "optimizations": record,
            "unshared_weights": self.unshared_weights,
            "engine_bytes": self.engine_bytes,
        }
