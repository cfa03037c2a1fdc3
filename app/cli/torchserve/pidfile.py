"""The file through which `torchserve --stop` finds the server."""

import contextlib
import fcntl
import os
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

# SageMaker's toolkit finds the server by this argument, and so do we when it is the Java one.
JAVA_MAIN = "org.pytorch.serve.ModelServer"


class AlreadyRunning(Exception):
    def __init__(self) -> None:
        super().__init__("TorchServe is already running; stop it first with torchserve --stop.")


def _path() -> Path:
    return Path(tempfile.gettempdir(), ".model_server.pid")


@contextlib.contextmanager
def held() -> Iterator[Path]:
    """Be the running server. The lock ends with the process, so a stale pid is never mistaken for it."""
    if running_pid():
        raise AlreadyRunning
    path = _path()
    with open(os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o644), "r+") as file:
        try:
            fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except (BlockingIOError, PermissionError):
            raise AlreadyRunning from None
        file.truncate()
        print(os.getpid(), file=file, flush=True)
        try:
            os.set_inheritable(file.fileno(), True)  # The lock has to outlast our becoming the supervisor.
            yield path
        finally:
            path.unlink(missing_ok=True)


def running_pid() -> int | None:
    """Not for the server itself to call: closing the file would release its lock."""
    try:
        with _path().open() as file:
            pid = int(file.read(32))
            try:
                fcntl.lockf(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except (BlockingIOError, PermissionError):
                return pid
    except (FileNotFoundError, ValueError):
        return None
    return pid if _is_java_server(pid) else None


def _is_java_server(pid: int) -> bool:
    """TorchServe itself takes no lock, and may still be running on the day of the move."""
    import psutil

    try:
        command = psutil.Process(pid).cmdline()
    except (psutil.Error, ValueError, OverflowError):
        return False
    return JAVA_MAIN in command and Path(command[0]).name == "java"


def wait_released(pid: int, timeout_s: float) -> bool:
    """Wait until that server is gone. It is not our child, so there is nothing to block on."""
    deadline = time.monotonic() + timeout_s
    while running_pid() == pid:
        if time.monotonic() > deadline:
            return False
        time.sleep(0.02)
    return True
