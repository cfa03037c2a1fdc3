"""What `ENABLE_TORCH_PROFILER` turns on."""

import logging
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from torch import profiler

logger = logging.getLogger(__name__)

_in_use = threading.Lock()  # torch has one profiler for the whole process.


@contextmanager
def profiling(model_name: str, arguments: dict[str, Any]) -> Iterator[profiler.profile | None]:
    """Write a trace of the block and log its summary. While another worker is profiling, do neither."""
    if not _in_use.acquire(blocking=False):
        yield None
        return
    try:
        folder = Path(tempfile.gettempdir(), "pytorch_profiler", model_name)
        defaults = {"record_shapes": True, "on_trace_ready": profiler.tensorboard_trace_handler(str(folder))}
        with profiler.profile(**defaults | arguments) as profile:
            yield profile
        logger.info("Profile of %s:\n%s", model_name, profile.key_averages().table("cpu_time_total", 10))
    finally:
        _in_use.release()
