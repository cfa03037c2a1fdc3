"""Temporary folders that a killed server cannot leave behind for good.

Each process that uses a folder holds a shared lock on it. One that has none is left over, and is swept.
"""

import contextlib
import fcntl
import os
import shutil
import tempfile
from collections.abc import Iterable
from pathlib import Path


class LockedFolder:
    def __init__(self, parent: Path, prefix: str) -> None:
        # Locked before it has the name that a sweep looks for.
        unnamed = Path(tempfile.mkdtemp(prefix=f".{prefix}", dir=parent))
        self._lock = os.open(unnamed, os.O_RDONLY)
        try_lock(self._lock, shared=True)
        self.path = unnamed.rename(unnamed.with_name(unnamed.name.removeprefix(".")))

    def ensure(self) -> None:
        """Make it again if it has vanished."""
        with contextlib.suppress(FileNotFoundError):
            if os.path.samestat(self.path.lstat(), os.fstat(self._lock)):
                return
        self.path.mkdir(0o700, parents=True, exist_ok=True)
        descriptor = open_folder(self.path)
        if os.fstat(descriptor).st_uid != os.geteuid():
            os.close(descriptor)
            raise PermissionError(f"{self.path} vanished, and another user has taken its name")
        try_lock(descriptor, shared=True)
        os.close(self._lock)
        self._lock = descriptor

    def close(self) -> None:
        shutil.rmtree(self.path, ignore_errors=True)
        os.close(self._lock)


def open_folder(folder: Path) -> int:
    return os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)


def try_lock(descriptor: int, *, shared: bool = False) -> bool:
    """Take a lock that ends with this process, however that ends. False on a disk without locks."""
    try:
        fcntl.flock(descriptor, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
    except OSError:
        return False
    return True


def sweep(folders: Iterable[Path]) -> None:
    """Remove those of these folders that no process has locked."""
    for folder in folders:
        with contextlib.suppress(OSError):  # Another user's, or just removed.
            descriptor = open_folder(folder)
            try:
                if os.fstat(descriptor).st_uid == os.getuid() and try_lock(descriptor):
                    shutil.rmtree(folder, ignore_errors=True)
            finally:
                os.close(descriptor)
