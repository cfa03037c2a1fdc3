"""Measure a worker's memory. All of it blocks."""

import contextlib
from collections.abc import Sequence
from dataclasses import replace

import psutil
import pynvml

from ts._optimize.engines.converter import CONVERTER
from workers import host
from workers.policies.sizes import Size, gpus_of

TRIM_ABOVE_BYTES = 16 * 2**20


class Gauge:
    """Make it just before the load, since a thread's size is what its load adds to the server."""

    def __init__(self, pids: Sequence[int], device: str, *, in_server: bool) -> None:
        self._pids, self._in_server = pids, in_server
        self._gpus = len(gpus_of(device))
        self._server_before = _resident() if in_server else (0, 0)
        self._gpus_before = _gpu_bytes(())[1] if self._gpus else 0
        self._loaded = Size()

    def after_load(self) -> Size:
        if self._in_server:
            if _resident()[0] - self._server_before[0] > TRIM_ABOVE_BYTES:
                host.trim_heap()  # A checkpoint that was read and freed would stay, and count.
            own, mapped = (
                max(0, now - then) for now, then in zip(_resident(), self._server_before, strict=True)
            )
            self._loaded = Size(own=own, shared=mapped)
        else:
            loading = sum(map(host.memory_given_back, self._pids))
            self._loaded = replace(self._of_processes(just_loaded=True), loading=loading)
        return self._loaded

    def read(self, engine_bytes: int) -> Size:
        """Its size now. Of what a thread takes later, only its engines can be told from the server's rest."""
        if self._in_server:
            return replace(self._loaded, own=max(self._loaded.own + engine_bytes, 0))
        return self._of_processes(just_loaded=False)

    def _of_processes(self, *, just_loaded: bool) -> Size:
        own, shared, pids = 0, 0, list(self._pids)
        for pid in self._pids:
            with contextlib.suppress(psutil.Error, OSError):  # It has just died, which its monitor reports.
                children = psutil.Process(pid).children(recursive=True)
                family = [pid, *(child.pid for child in children if not _is_converter(child))]
                pids += family
                memories = [host.process_memory(member, with_forks=len(family) > 1) for member in family]
                own += sum(memory.own for memory in memories)
                shared = max(shared, *(memory.weights for memory in memories))
        gpu = self._loaded.gpu
        if self._gpus:
            of_ours, in_all = _gpu_bytes(pids)
            # In a container the driver may list the host's pids. Then only the load's effect can be seen.
            if of_ours or just_loaded:
                gpu = (of_ours or max(0, in_all - self._gpus_before)) // self._gpus
        return Size(own, shared, gpu, self._loaded.loading)


def _is_converter(process: psutil.Process) -> bool:
    """It ends soon. Counting it would put its model to sleep before it can."""
    with contextlib.suppress(psutil.Error):
        return process.cmdline()[-1:] == [CONVERTER]
    return False


def _resident() -> tuple[int, int]:
    """This process's anonymous memory, and its mapped files."""
    memory = psutil.Process().memory_info()
    mapped = getattr(memory, "shared", 0)  # macOS does not tell them apart.
    return memory.rss - mapped, mapped


def _gpu_bytes(pids: Sequence[int]) -> tuple[int, int]:
    """What these processes have on all GPUs, and what is in use there altogether."""
    of_ours = in_all = 0
    with contextlib.suppress(pynvml.NVMLError), contextlib.ExitStack() as stack:
        pynvml.nvmlInit()
        stack.callback(pynvml.nvmlShutdown)
        for index in range(pynvml.nvmlDeviceGetCount()):
            with contextlib.suppress(pynvml.NVMLError):  # One card may be lost, or refuse, as under MIG.
                card = pynvml.nvmlDeviceGetHandleByIndex(index)
                in_all += pynvml.nvmlDeviceGetMemoryInfo(card).used
                running = pynvml.nvmlDeviceGetComputeRunningProcesses(card)
                of_ours += sum(each.usedGpuMemory or 0 for each in running if each.pid in pids)
    return of_ours, in_all
