"""Every call that only Linux has, each with the path that macOS takes instead."""

import contextlib
import ctypes
import fcntl
import itertools
import mmap
import os
import re
import resource
import signal
import struct
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from workers.logs import log

# The variable lets tests take the macOS path on Linux.
LINUX = os.environ.get("_RELIGHT_PLATFORM", sys.platform) == "linux"

_CGROUP = Path("/sys/fs/cgroup")
_CLONE_FS = 0x200
_DONT_NEED = 4
_F_SETSIG = 10
_MFD_CLOEXEC = 1
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_SET_CHILD_SUBREAPER = 36
_SIGNAL_STACK_BYTES = 256 * 2**10
# One entry of /proc/PID/smaps, for a file of weights: its addresses, its device and inode, and its fields.
_MAPPED_WEIGHTS = re.compile(
    rb"(?m)^(\w+)-(\w+) \S+ \S+ (\S+ \d+) "
    rb".*(?:\.safetensors|\.weights|\.gguf|/blobs/\w+)"  # The hub's cache names a file by its hash.
    rb"(?: \(deleted\))?\n((?s:.*?))VmFlags"
)
_NOTHING_WRITTEN = re.compile(rb"\n(?:Anonymous|Swap): +0 kB")
_GPU_DRIVERS = ("/dev/nvidiactl", "/dev/dxg", "/dev/kfd")  # NVIDIA, WSL, ROCm.
# The count alone comes from the driver, which also counts GPUs that are too old or too new for this torch.
_GPU_PROBE = """
import sys, torch
if count := torch.cuda.device_count():
    torch.cuda.init()
    try:
        torch.ones(1, device="cuda").add(1).item()
    except RuntimeError as error:
        if "no kernel image" in str(error):  # Any other, such as a full GPU, may pass.
            sys.exit(str(error).splitlines()[0])
print(count)
"""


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


def available_memory(cgroup: Path = _CGROUP) -> int:
    """The bytes that we may still take. In a container that is often far less than the host has free."""
    groups = [(folder, "memory.max", "memory.current", "inactive_file") for folder in _own_cgroups(cgroup)]
    groups.append(
        (cgroup / "memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file")
    )
    available: int = psutil.virtual_memory().available
    for folder, limit_file, usage_file, idle_field in groups:
        limit, usage, stat = (_read(folder / name) for name in (limit_file, usage_file, "memory.stat"))
        if limit and usage and limit[0].isdigit():  # Unlimited is "max".
            # The usage counts cached files, which the kernel drops when it needs the room.
            idle = int(stat[stat.index(idle_field) + 1]) if idle_field in stat else 0
            available = min(available, int(limit[0]) - int(usage[0]) + idle)
    return max(available, 0)


def oom_kills() -> int | None:
    """How often the kernel has killed for memory in our control group, where it says."""
    words = _read(_own_cgroups(_CGROUP)[0] / "memory.events")
    return int(words[words.index("oom_kill") + 1]) if "oom_kill" in words else None


def mark_expendable(pid: int) -> None:
    """If memory runs out, have the kernel kill this process before any other, where it can be told."""
    if LINUX:
        with contextlib.suppress(OSError):  # It has ended already.
            Path(f"/proc/{pid}/oom_score_adj").write_text("1000")


class ProcessMemory(NamedTuple):
    own: int  # The bytes that would be free if it ended, apart from `weights`.
    weights: int  # Mapped from files, so that other processes may have the same pages.


def process_memory(pid: int, *, with_forks: bool) -> ProcessMemory:
    """`with_forks` counts its share of the pages that it has in common with others. Raises psutil.Error."""
    process = psutil.Process(pid)
    if not LINUX:
        return ProcessMemory(process.memory_info().rss, 0)
    memory: Any = process.memory_full_info()
    try:
        entries = [each[-1] for each in _MAPPED_WEIGHTS.findall(Path(f"/proc/{pid}/smaps").read_bytes())]
    except OSError:
        raise psutil.NoSuchProcess(pid) from None

    def total(field: bytes) -> int:
        return 1024 * sum(int(kb) for each in entries for kb in re.findall(rb"\n%s: +(\d+)" % field, each))

    written = total(b"Anonymous")  # A page that it has written to is its own copy.
    own = memory.pss - total(b"Pss") if with_forks else memory.uss - total(b"Private_(?:Clean|Dirty)")
    return ProcessMemory(max(0, own + written), total(b"Rss") - written)


def mapped_files() -> list[range]:
    """The addresses at which this process has mapped files privately, where the system says."""
    maps = Path("/proc/self/maps").read_bytes() if LINUX else b""
    found = re.findall(rb"(?m)^(\w+)-(\w+) rw-p .* /.*$", maps)
    return [range(int(start, 16), int(end, 16)) for start, end in found]


def release_memory(addresses: Sequence[int]) -> None:
    """Give back freed memory, and the pages of the files of weights that are mapped at these addresses.

    They are read again when they are used. A mapping that has been written to is left alone.
    """
    trim_heap()
    smaps = Path("/proc/self/smaps").read_bytes() if LINUX else b""
    entries = _MAPPED_WEIGHTS.findall(smaps)
    found = [(range(int(start, 16), int(end, 16)), file, fields) for start, end, file, fields in entries]
    files = {file for span, file, _ in found if any(map(span.__contains__, addresses))}
    for span, file, fields in found:  # One file may be mapped in many pieces.
        if file in files and len(_NOTHING_WRITTEN.findall(fields)) == 2:
            ctypes.CDLL(None).madvise(ctypes.c_void_p(span.start), ctypes.c_size_t(len(span)), _DONT_NEED)


def memory_given_back(pid: int) -> int:
    """How far a process is below its peak, in bytes, where the system says."""
    fields = dict(itertools.pairwise(_read(Path(f"/proc/{pid}/status"))))
    return 1024 * (int(fields.get("VmHWM:", 0)) - int(fields.get("VmRSS:", 0)))


def trim_heap() -> None:
    """Give freed memory back to the system. Only glibc keeps it until it is asked."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def count_gpus() -> int:
    """Ask a throwaway process, so that the server never initialises CUDA."""
    if not LINUX or not any(os.path.exists(driver) for driver in _GPU_DRIVERS):
        return 0
    probe = subprocess.run(
        [sys.executable, "-P", "-c", _GPU_PROBE], capture_output=True, text=True, timeout=300
    )
    if probe.returncode == 0:
        return int(probe.stdout.split()[-1])
    cause = probe.stderr.strip().rpartition("\n")[2] or f"the probe ended with status {probe.returncode}"
    log.warning("This machine has a GPU driver, but torch cannot use it, so models get the CPU: %s", cause)
    return 0


def has_mps() -> bool:
    return os.uname().sysname == "Darwin" and os.uname().machine == "arm64"


def loopback_interface() -> str:
    return "lo0" if os.uname().sysname == "Darwin" else "lo"


def memory_file() -> int:
    """The descriptor of a sparse file with no name. Only on Linux is it sure to stay off the disk."""
    # Not `os.memfd_create`, which conda's Python lacks. A sandbox may refuse the call.
    if LINUX and (descriptor := ctypes.CDLL(None).memfd_create(b"relight", _MFD_CLOEXEC)) >= 0:
        return int(descriptor)
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())


def detach_working_directory() -> bool:
    """Give the calling thread a working directory of its own. A container may refuse."""
    return LINUX and ctypes.CDLL(None).unshare(_CLONE_FS) == 0


def keep_freed_memory() -> None:
    """Keep up to 128 MB for the next batch. glibc would return it, and fault every page in again."""
    tuned = any(name.startswith(("MALLOC_TRIM", "MALLOC_MMAP", "GLIBC_TUNABLES")) for name in os.environ)
    if LINUX and not tuned and (mallopt := getattr(ctypes.CDLL(None), "mallopt", None)):  # musl has none.
        mallopt(_M_MMAP_THRESHOLD, 32 * 2**20)  # The most that glibc allows.
        mallopt(_M_TRIM_THRESHOLD, 128 * 2**20)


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


class Activity(NamedTuple):
    running: bool  # It is on a core, or waits for one.
    times_blocked: int


def thread_activity(native_id: int) -> Activity | None:
    """What a thread of any process is doing, where the system says."""
    fields = dict(itertools.pairwise(_read(Path(f"/proc/{native_id}/status"))))
    blocked = int(fields.get("voluntary_ctxt_switches:", 0))
    return Activity(fields["State:"] == "R", blocked) if blocked else None


def die_when_closed(pipe: int, *, with_group: bool = True) -> None:
    """End this process when the far end of `pipe` closes. Needs no thread, and so not the GIL."""
    if LINUX:
        fcntl.fcntl(pipe, _F_SETSIG, signal.SIGKILL)
        # A child's group holds whatever its handler has started.
        fcntl.fcntl(pipe, fcntl.F_SETOWN, -os.getpgrp() if with_group else os.getpid())
    else:
        exit_on(signal.SIGIO)
        fcntl.fcntl(pipe, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(pipe, fcntl.F_SETFL, fcntl.fcntl(pipe, fcntl.F_GETFL) | os.O_ASYNC)


def adopt_orphans() -> None:
    """Become the parent of any descendant whose own parent dies, where the system allows it."""
    if LINUX:
        ctypes.CDLL(None).prctl(_SET_CHILD_SUBREAPER, *map(ctypes.c_ulong, (1, 0, 0, 0)))


def socket_identity(pid: int, descriptor: int) -> object:
    """What stays the same for as long as a process keeps that TCP socket open. None if it has none."""
    with contextlib.suppress(OSError, psutil.Error):
        if LINUX:  # psutil would read the whole system's table of connections.
            return os.readlink(f"/proc/{pid}/fd/{descriptor}")
        return next(
            (each for each in psutil.Process(pid).net_connections("tcp") if each.fd == descriptor), None
        )
    return None


def exit_on(signum: int) -> None:
    """Make a signal end this process, with its number as the status. It needs no GIL."""
    libc = ctypes.CDLL(None)
    libc.signal(signum, libc._exit)


@contextlib.contextmanager
def signal_stack() -> Iterator[None]:
    """Give the calling thread a spare stack, without which `faulthandler` cannot report an overflow."""
    libc, size = ctypes.CDLL(None), _SIGNAL_STACK_BYTES
    with mmap.mmap(-1, size) as memory:  # Its pages cost nothing until they are used.
        address = ctypes.addressof(ctypes.c_char.from_buffer(memory))
        # Linux's `stack_t` has its flags before its size, and macOS's after. Each has its own SS_DISABLE.
        if sys.platform == "linux":
            on, off = struct.pack("PiN", address, 0, size), struct.pack("PiN", 0, 2, size)
        else:
            on, off = struct.pack("PNi", address, size, 0), struct.pack("PNi", 0, size, 4)
        libc.sigaltstack(on, None)
        try:
            yield
        finally:
            libc.sigaltstack(off, None)


def _own_cgroups(root: Path) -> list[Path]:
    """Our version 2 control group, then its parents."""
    own = next((line[4:] for line in _read(Path("/proc/self/cgroup")) if line.startswith("0::/")), "")
    return [root / folder for folder in (Path(own), *Path(own).parents)]


def _read(path: Path) -> list[str]:
    """The words of one of Linux's own files, or none."""
    try:
        return path.read_text().split() if LINUX else []
    except OSError:
        return []
