"""Every call that only Linux has, each with the path that macOS takes instead."""

import ctypes
import fcntl
import os
import resource
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

# The variable lets tests take the macOS path on Linux.
LINUX = os.environ.get("_RELIGHT_PLATFORM", sys.platform) == "linux"

_CGROUP = Path("/sys/fs/cgroup")
_CLONE_FS = 0x200
_F_SETSIG = 10
_GPU_DRIVERS = ("/dev/nvidiactl", "/dev/dxg", "/dev/kfd")  # NVIDIA, WSL, ROCm.


def cpu_quota(cgroup: Path = _CGROUP) -> int:
    """How many cores we may keep busy. In a container that is often far fewer than it can see."""
    if sys.platform != "linux" or not LINUX:
        return os.cpu_count() or 1
    cores = len(os.sched_getaffinity(0))
    limits = [_read(folder / "cpu.max") for folder in _own_cgroups(cgroup)]
    limits.append(_read(cgroup / "cpu/cpu.cfs_quota_us") + _read(cgroup / "cpu/cpu.cfs_period_us"))
    for limit in limits:
        if len(limit) == 2 and limit[0].isdigit():  # Unlimited is "max" or -1.
            cores = min(cores, int(limit[0]) // int(limit[1]))
    return max(cores, 1)


def oom_kills() -> int | None:
    """How often the kernel has killed for memory in our control group, where it says."""
    words = _read(_own_cgroups(_CGROUP)[0] / "memory.events") if LINUX else []
    return int(words[words.index("oom_kill") + 1]) if "oom_kill" in words else None


def count_gpus() -> int:
    """Ask a throwaway process, so that the server never initialises CUDA."""
    if not LINUX or not any(os.path.exists(driver) for driver in _GPU_DRIVERS):
        return 0
    probe = [sys.executable, "-P", "-c", "import torch; print(torch.cuda.device_count())"]
    return int(subprocess.run(probe, capture_output=True, check=True, timeout=300).stdout.split()[-1])


def has_mps() -> bool:
    return os.uname().sysname == "Darwin" and os.uname().machine == "arm64"


def loopback_interface() -> str:
    return "lo0" if os.uname().sysname == "Darwin" else "lo"


def detach_working_directory() -> bool:
    """Give the calling thread a working directory of its own. A container may refuse."""
    return LINUX and ctypes.CDLL(None).unshare(_CLONE_FS) == 0


def thread_cpu_clock() -> int | None:
    """A clock, for `time.clock_gettime` in any thread, of the CPU time of the calling thread."""
    if sys.platform != "linux" or not LINUX:
        return None
    return time.pthread_getcpuclockid(threading.get_ident())


def times_blocked() -> int | None:
    """How often the calling thread has had to wait for something other than a core."""
    if sys.platform != "linux" or not LINUX:
        return None
    return resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw


def die_when_closed(pipe: int) -> None:
    """End this process when the far end of `pipe` closes. Needs no thread, and so not the GIL."""
    if LINUX:
        fcntl.fcntl(pipe, _F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(pipe, fcntl.F_SETOWN, -os.getpgrp())  # With whatever the handler has started.
    else:
        libc = ctypes.CDLL(None)
        libc.signal(signal.SIGIO, libc._exit)
        fcntl.fcntl(pipe, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(pipe, fcntl.F_SETFL, fcntl.fcntl(pipe, fcntl.F_GETFL) | os.O_ASYNC)


def _own_cgroups(root: Path) -> list[Path]:
    """Our version 2 control group, then its parents."""
    own = next((line[4:] for line in _read(Path("/proc/self/cgroup")) if line.startswith("0::/")), "")
    return [root / folder for folder in (Path(own), *Path(own).parents)]


def _read(path: Path) -> list[str]:
    try:
        return path.read_text().split()
    except OSError:
        return []
