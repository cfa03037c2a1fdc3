"""The folders that archives are unpacked into. A lock on one tells a live server's from a dead one's."""

import contextlib
import fcntl
import os
import secrets
import shutil
import tempfile
import threading
from pathlib import Path

from app.config.state import surviving

_PREFIX = "relight-models-"


class _LockedFolder:
    def __init__(self, parent: Path) -> None:
        # Locked before it has the name that a sweep looks for.
        unnamed = Path(tempfile.mkdtemp(prefix=f".{_PREFIX}", dir=parent))
        self._lock = os.open(unnamed, os.O_RDONLY)
        try_lock(self._lock)
        self.path = unnamed.rename(unnamed.with_name(unnamed.name.removeprefix(".")))

    def ensure(self) -> None:
        """Make it again if it has vanished."""
        with contextlib.suppress(FileNotFoundError):
            if os.path.samestat(self.path.lstat(), os.fstat(self._lock)):
                return
        self.path.mkdir(0o700, parents=True, exist_ok=True)
        descriptor = os.open(self.path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
        if os.fstat(descriptor).st_uid != os.geteuid():
            os.close(descriptor)
            raise PermissionError(f"{self.path} vanished, and another user has taken its name")
        try_lock(descriptor)
        os.close(self._lock)
        self._lock = descriptor

    def close(self) -> None:
        shutil.rmtree(self.path, ignore_errors=True)
        os.close(self._lock)


class Scratch:
    """Making one removes those of servers that were killed. All of it blocks.

    `like_torchserve` puts each model's folder straight under $TEMP/models, where its users look for it.
    """

    def __init__(self, *, like_torchserve: bool = False) -> None:
        parent = _temp_folder()
        self._models = parent / "models" if like_torchserve else None
        for folder in filter(None, [parent, self._models]):
            _sweep(folder)
        self._root = _LockedFolder(parent)
        self.path = self._root.path
        self._outside: dict[Path, _LockedFolder] = {}
        self._copies: dict[Path, tuple[Path, bytes]] = {}
        self._mutex = threading.RLock()

    def new_folder(self, cleanup: contextlib.ExitStack) -> Path:
        """An empty folder that lasts until `cleanup` closes."""
        with self._mutex:
            if self._models and _is_safe(self._models):
                locked = _LockedFolder(self._models.resolve())
                self._outside[locked.path] = locked
                cleanup.callback(lambda: self._outside.pop(locked.path).close())
                return locked.path
            self._root.ensure()
            folder = Path(tempfile.mkdtemp(prefix="", dir=self.path))
        cleanup.callback(shutil.rmtree, folder, ignore_errors=True)
        return folder

    def new_name(self, cleanup: contextlib.ExitStack) -> Path:
        """For a folder that a worker may make, and that then lasts until `cleanup` closes."""
        cleanup.callback(shutil.rmtree, folder := self.path / secrets.token_hex(8), ignore_errors=True)
        return folder

    def ensure(self, folder: Path) -> None:
        """Make one of its folders again, empty, if it has vanished."""
        with self._mutex:
            self._outside.get(folder, self._root).ensure()
            folder.mkdir(0o700, exist_ok=True)

    def copy_of(self, file: Path) -> Path:
        """A copy of a file that the configuration names, for workers to read. The file is read once."""
        with self._mutex:
            if file not in self._copies:
                copy = self.path / f"copy-{len(self._copies)}" / file.name
                self._copies[file] = copy, surviving(file).read_bytes()
            self.restore_copies()
            return self._copies[file][0]

    def restore_copies(self) -> None:
        with self._mutex:
            for copy, content in self._copies.values():
                if not copy.exists():
                    self.ensure(copy.parent)
                    copy.write_bytes(content)

    def close(self) -> None:
        self._root.close()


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


def _is_safe(shared: Path) -> bool:
    """Whether we can use this folder. Its owner could put other code in a model's place."""
    try:
        shared.mkdir(0o755, parents=True, exist_ok=True)
        owners = {shared.lstat().st_uid, shared.stat().st_uid}
    except OSError:
        return False
    return owners <= {0, os.geteuid()} and os.access(shared, os.W_OK)


def _sweep(parent: Path) -> None:
    for folder in parent.glob(f"{_PREFIX}*"):
        with contextlib.suppress(OSError):  # Another user's, or just removed.
            descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
            try:
                if os.fstat(descriptor).st_uid == os.getuid() and try_lock(descriptor):
                    shutil.rmtree(folder, ignore_errors=True)
            finally:
                os.close(descriptor)
