"""The folders that archives are unpacked into."""

import contextlib
import os
import secrets
import shutil
import tempfile
import threading
from collections import Counter
from collections.abc import Callable, Hashable, Iterable
from pathlib import Path

from app.config.state import surviving
from app.supervision.folders import LockedFolder, open_folder, sweep, try_lock

PREFIX = "relight-models-"


class Scratch:
    """Making one removes those of servers that were killed. All of it blocks.

    `like_torchserve` puts each model's folder straight under $TEMP/models, where its users look for it.
    """

    def __init__(self, *, like_torchserve: bool = False) -> None:
        parent = _temp_folder()
        self._models = parent / "models" if like_torchserve else None
        for folder in filter(None, [parent, self._models]):
            sweep(folder.glob(f"{PREFIX}*"))
        self._root = LockedFolder(parent, PREFIX)
        self.path = self._root.path
        self._outside: dict[Path, LockedFolder] = {}
        self._copies: dict[Path, tuple[Path, bytes]] = {}
        self._shared: dict[Hashable, Path] = {}
        self._users: Counter[Hashable] = Counter()
        self._mutex = threading.RLock()

    @property
    def folders(self) -> list[Path]:
        """The locked folders, which hold all of its files. It does not block."""
        return [self.path, *self._outside]

    def new_folder(self, cleanup: contextlib.ExitStack) -> Path:
        """An empty folder that lasts until `cleanup` closes."""
        with self._mutex:
            if self._models and _is_safe(self._models):
                locked = LockedFolder(self._models.resolve(), PREFIX)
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

    def shared_name(self, key: Hashable, cleanup: contextlib.ExitStack) -> Path:
        """As `new_name`, but all who give one key get one folder, which lasts until the last has left."""

        def leave() -> None:
            with self._mutex:
                self._users[key] -= 1
                if not self._users[key]:
                    del self._users[key]
                    shutil.rmtree(self._shared.pop(key), ignore_errors=True)

        with self._mutex:
            self._users[key] += 1
            cleanup.callback(leave)
            return self._shared.setdefault(key, self.path / secrets.token_hex(8))

    def ensure(self, folder: Path) -> None:
        """Make one of its folders again, empty, if it has vanished."""
        with self._mutex:
            self._outside.get(folder, self._root).ensure()
            folder.mkdir(0o700, exist_ok=True)

    def restorer(self, folder: Path, fill: Callable[[Path], object]) -> Callable[[bool], bool]:
        """What puts back the files that a cleaner takes from `folder`. `fill` puts them into an empty one."""
        entries = sorted(path.relative_to(folder) for path in folder.rglob("*"))  # Parents come first.
        # No handler opens its manifest again, so a cleaner that goes by age takes that file first.
        manifest = [path for path in entries if path.name == "MANIFEST.json"][:1]

        def restore(thorough: bool) -> bool:
            had_vanished = not folder.exists()
            looked_for = entries if thorough else manifest
            if had_vanished or not all(os.path.lexists(folder / entry) for entry in looked_for):
                with contextlib.ExitStack() as temporary:
                    fill(fresh := self.new_folder(temporary))
                    self.ensure(folder)
                    for entry in entries:
                        if os.path.lexists(fresh / entry) and not os.path.lexists(folder / entry):
                            (fresh / entry).rename(folder / entry)
            return had_vanished

        return restore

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


class SharedLocks:
    """Locks on another process's folders, which keep those from being swept if that process dies."""

    def __init__(self) -> None:
        self._descriptors: dict[Path, int] = {}

    @property
    def folders(self) -> set[Path]:
        return set(self._descriptors)

    def acquire(self, folders: Iterable[Path]) -> None:
        """A folder that is held already is locked anew, since it may have vanished and been made again."""
        for folder in folders:
            with contextlib.suppress(OSError):  # Its process has just removed it.
                try_lock(descriptor := open_folder(folder), shared=True)
                self.release([folder])
                self._descriptors[folder] = descriptor

    def release(self, folders: Iterable[Path]) -> None:
        for folder in self._descriptors.keys() & folders:
            os.close(self._descriptors.pop(folder))

    def close(self) -> None:
        self.release(folders := self.folders)
        sweep(folders)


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
