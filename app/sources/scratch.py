"""The folder that archives are unpacked into. A lock on it tells a live server's from a dead one's."""

import contextlib
import fcntl
import os
import shutil
import tempfile
from pathlib import Path

_PREFIX = "relight-models-"


class Scratch:
    """Making one removes those of servers that were killed. All of it blocks."""

    def __init__(self) -> None:
        parent = _temp_folder()
        _sweep(parent)
        # Locked before it has the name that a sweep looks for.
        unnamed = Path(tempfile.mkdtemp(prefix=f".{_PREFIX}", dir=parent))
        self._lock = os.open(unnamed, os.O_RDONLY)
        try_lock(self._lock)
        self.path = unnamed.rename(unnamed.with_name(unnamed.name.removeprefix(".")))

    def new_folder(self, cleanup: contextlib.ExitStack) -> Path:
        """An empty folder that lasts until `cleanup` closes."""
        folder = Path(tempfile.mkdtemp(prefix="", dir=self.path))
        cleanup.callback(shutil.rmtree, folder, ignore_errors=True)
        return folder

    def close(self) -> None:
        shutil.rmtree(self.path, ignore_errors=True)
        os.close(self._lock)


def try_lock(descriptor: int) -> bool:
    """Take a lock that ends with this process, however that ends. False on a disk without locks."""
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError:
        return False
    return True


def _temp_folder() -> Path:
    chosen = os.environ.get("TEMP")  # TorchServe's users set this one, so it beats TMPDIR.
    return Path(chosen if chosen and os.path.isdir(chosen) else tempfile.gettempdir()).resolve()


def _sweep(parent: Path) -> None:
    for folder in parent.glob(f"{_PREFIX}*"):
        with contextlib.suppress(OSError):  # Another user's, or just removed.
            descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
            try:
                if os.fstat(descriptor).st_uid == os.getuid() and try_lock(descriptor):
                    shutil.rmtree(folder, ignore_errors=True)
            finally:
                os.close(descriptor)
