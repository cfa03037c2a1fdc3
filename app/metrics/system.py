"""The host's CPU, memory, disk and GPUs."""

import contextlib
import logging
import threading
import time
from collections.abc import Iterator

import psutil
import pynvml

from app.metrics.series import Labels
from app.metrics.store import Reading

logger = logging.getLogger(__name__)

MAX_AGE_S = 5  # However often the server is scraped, it measures no more often than this.
NVML_TIMEOUT_S = 3


class SystemMonitor:
    """Asks NVML about GPUs, which needs no CUDA context and so takes none of their memory."""

    def __init__(self, labels: Labels, *, gpus: bool) -> None:
        self._labels = labels
        self._has_nvml = gpus
        self._asking = threading.Thread()
        self._lock = threading.Lock()
        self._cpu = _cpu_seconds()
        self._readings: list[Reading] = []
        self._stale_at = 0.0
        self._warned = False

    def read(self) -> list[Reading]:
        """Blocks, so call it in a thread."""
        with self._lock:
            if time.monotonic() >= self._stale_at:
                self._readings = [*self._host(), *self._gpus()]
                self._stale_at = time.monotonic() + MAX_AGE_S
            return self._readings

    def _host(self) -> Iterator[Reading]:
        memory, disk = psutil.virtual_memory(), psutil.disk_usage("/")
        values = {
            "CPUUtilization": self._cpu_percent(),
            "MemoryUsed": memory.used / 2**20,
            "MemoryAvailable": memory.available / 2**20,
            "MemoryUtilization": memory.percent,
            "DiskUsage": disk.used / 2**30,
            "DiskAvailable": disk.free / 2**30,
            "DiskUtilization": disk.percent,
        }
        return (Reading(name, self._labels, value) for name, value in values.items())

    def _cpu_percent(self) -> float:
        # psutil.cpu_percent keeps its last sample per thread, and these calls change threads.
        (idle_before, total_before), self._cpu = self._cpu, _cpu_seconds()
        idle, total = self._cpu[0] - idle_before, self._cpu[1] - total_before
        return round(100 * min(max(1 - idle / total, 0), 1), 1) if total > 0 else 0.0

    def _gpus(self) -> list[Reading]:
        readings: list[Reading] = []
        if self._has_nvml and not self._asking.is_alive():  # A driver that hangs keeps one thread, no more.
            self._asking = threading.Thread(target=self._ask_nvml, args=[readings], daemon=True)
            self._asking.start()
            self._asking.join(NVML_TIMEOUT_S)
        if self._asking.is_alive():
            self._warn("it does not answer")
        return readings.copy()

    def _ask_nvml(self, readings: list[Reading]) -> None:
        try:
            pynvml.nvmlInit()
            try:
                for index in range(pynvml.nvmlDeviceGetCount()):
                    readings += self._gpu(index)
            finally:
                pynvml.nvmlShutdown()
        except pynvml.NVMLError_LibraryNotFound:
            self._has_nvml = False
        except pynvml.NVMLError as error:
            self._warn(error)

    def _gpu(self, index: int) -> Iterator[Reading]:
        level, host = self._labels
        labels = (level, ("DeviceId", str(index)), host)
        try:
            card = pynvml.nvmlDeviceGetHandleByIndex(index)
        except pynvml.NVMLError as error:  # The other cards may be well.
            self._warn(f"GPU {index}: {error}")
            return
        with contextlib.suppress(pynvml.NVMLError):  # Under MIG, a card cannot measure this.
            yield Reading("GPUUtilization", labels, pynvml.nvmlDeviceGetUtilizationRates(card).gpu)
        with contextlib.suppress(pynvml.NVMLError, ZeroDivisionError):
            memory = pynvml.nvmlDeviceGetMemoryInfo(card, version=pynvml.nvmlMemory_v2)
            yield Reading("GPUMemoryUsed", labels, memory.used / 2**20)
            yield Reading("GPUMemoryUtilization", labels, 100 * memory.used / memory.total)

    def _warn(self, cause: object) -> None:
        if not self._warned:
            self._warned = True
            logger.warning("GPU metrics are left out while NVML fails: %s", cause)


def _cpu_seconds() -> tuple[float, float]:
    """Idle and total seconds since boot."""
    times = psutil.cpu_times()._asdict()
    # Linux counts a guest's time a second time under user and nice.
    total = sum(seconds for name, seconds in times.items() if not name.startswith("guest"))
    return times["idle"] + times.get("iowait", 0.0), total
