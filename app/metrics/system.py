"""The host's CPU, memory, disk and GPUs."""

import contextlib
import logging
import shutil
import subprocess
import threading
import time
from collections.abc import Iterator

import psutil

from app.metrics.series import Labels
from app.metrics.store import Reading

logger = logging.getLogger(__name__)

MAX_AGE_S = 5  # However often the server is scraped, it measures no more often than this.
NVIDIA_SMI_TIMEOUT_S = 3
_GPU_QUERY = ["--query-gpu=index,utilization.gpu,memory.used,memory.total", "--format=csv,noheader,nounits"]


class SystemMonitor:
    """Asks nvidia-smi about GPUs, because a process that has touched CUDA can no longer fork."""

    def __init__(self, labels: Labels, *, gpus: bool) -> None:
        self._labels = labels
        self._nvidia_smi = shutil.which("nvidia-smi") if gpus else None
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
        if self._nvidia_smi is None:
            return []
        try:
            report = subprocess.check_output(
                [self._nvidia_smi, *_GPU_QUERY],
                stdin=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                timeout=NVIDIA_SMI_TIMEOUT_S,
            )
        except (OSError, subprocess.SubprocessError) as error:
            if not self._warned:
                self._warned = True
                logger.warning("GPU metrics are left out while nvidia-smi fails: %s", error)
            return []
        rows = (line.split(",") for line in report.decode(errors="replace").splitlines())
        return [reading for row in rows if len(row) == 4 for reading in self._gpu(*row)]

    def _gpu(self, index: str, busy: str, used: str, total: str) -> Iterator[Reading]:
        level, host = self._labels
        labels = (level, ("DeviceId", index.strip()), host)
        # What a card cannot measure reads "[N/A]", as utilisation does under MIG.
        with contextlib.suppress(ValueError):
            yield Reading("GPUUtilization", labels, float(busy))
        with contextlib.suppress(ValueError, ZeroDivisionError):
            yield Reading("GPUMemoryUsed", labels, float(used))
            yield Reading("GPUMemoryUtilization", labels, 100 * float(used) / float(total))


def _cpu_seconds() -> tuple[float, float]:
    """Idle and total seconds since boot."""
    times = psutil.cpu_times()._asdict()
    # Linux counts a guest's time a second time under user and nice.
    total = sum(seconds for name, seconds in times.items() if not name.startswith("guest"))
    return times["idle"] + times.get("iowait", 0.0), total
