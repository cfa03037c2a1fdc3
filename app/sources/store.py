"""The model store: the archives in it, and the copies of those that the API fetched."""

import contextlib
import json
import logging
import os
import shutil
from pathlib import Path

from app.archives import formats
from app.archives.manifest import MANIFEST_FOLDER, MANIFEST_PATH, peek_manifest
from app.archives.unpack import content_root
from app.supervision.folders import try_lock
from workers.errors import ModelNotFound

log = logging.getLogger("relight.registry")

ARCHIVE_SUFFIXES = (".mar", ".tar.gz", ".tgz", ".model")
_NOTE = ".fetched"
_MAX_NAMESAKES = 1000


def stem(name: str) -> str:
    suffix = next((suffix for suffix in ARCHIVE_SUFFIXES if name.lower().endswith(suffix)), "")
    return name[: len(name) - len(suffix)]


def list_store(store: Path) -> list[Path]:
    try:
        return sorted(path for path in store.iterdir() if not path.name.startswith("."))
    except OSError as error:
        raise ModelNotFound(f"Cannot read the model store {store}: {error.strerror}") from None


def list_archives(store: Path, *, bare_folders: bool) -> list[str]:
    """What `all` stands for. `bare_folders` includes folders that have no manifest."""
    return [path.name for path in list_store(store) if _is_model(path, bare_folders)]


def is_store(folder: Path) -> bool:
    """False for a model of another format, whose files may be named as archives are, like tokenizer.model."""
    archives = filter(_is_packed, list_store(folder))
    is_sure = (path.suffix == ".mar" or path.is_dir() or peek_manifest(path).document for path in archives)
    return not formats.explain(folder, folder.name) or any(is_sure)


def _is_model(path: Path, bare_folders: bool) -> bool:
    if not path.name.isprintable():
        log.warning("Skipping %a in the model store: its name is not printable text", path.name)
        return False
    if _is_packed(path) or (bare_folders and os.path.isdir(path)):
        # A fetched copy comes back through the snapshot, with the settings that it was registered with.
        return not StoreCopy(path).is_ours()
    if other := formats.explain(path, "it"):
        log.info("Skipping %r in the model store: %s", path.name, other)
    elif os.path.isdir(path):
        log.info("Skipping the folder %r in the model store: it has no %s", path.name, MANIFEST_PATH)
    return False


def _is_packed(path: Path) -> bool:
    if not os.path.isdir(path):
        return stem(path.name) != path.name
    try:
        return (content_root(path, MANIFEST_FOLDER) / MANIFEST_PATH).exists()
    except OSError:
        return False


class StoreCopy:
    """A fetched archive, kept so that a restart does not need its URL, whose signature may have expired.

    A hidden note beside it says that it is ours to replace or delete, and is locked while a server uses it.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self._note = path.with_name(f".{path.name}{_NOTE}")
        self._partial = path.with_name(f".{path.name}.part")
        self._lock: int | None = None

    def is_ours(self) -> bool:
        """False once somebody has put a file of their own under its name."""
        try:
            return bool(json.loads(self._note.read_bytes()) == _note_for(self.path))
        except (OSError, ValueError):
            return False

    def claim(self) -> bool:
        """Become the only one who may change it. False if the name is a user's file, or in use."""
        if os.path.lexists(self.path) and not self.is_ours():
            return False
        try:
            descriptor = os.open(self._note, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o644)
        except OSError:  # A read-only store.
            return False
        if try_lock(descriptor):
            self._lock = descriptor
        else:
            os.close(descriptor)
        return self._lock is not None

    def fill(self, archive: Path) -> None:
        self.path.unlink(missing_ok=True)
        shutil.move(archive, self._partial)
        self._note.write_text(json.dumps(_note_for(self._partial)))
        self._partial.rename(self.path)

    def delete(self) -> None:
        with contextlib.suppress(OSError):
            if self.is_ours():
                self.path.unlink()
            self._partial.unlink(missing_ok=True)
            self._note.unlink()
        self.release()

    def release(self) -> None:
        if self._lock is not None:
            os.close(self._lock)
            self._lock = None


def keep_copy(archive: Path, store: Path) -> StoreCopy | None:
    """Move `archive` into the store, numbered if its name is taken. None if the store cannot take it."""
    base = stem(archive.name).removesuffix(".war")
    numbered = (f"{base}-{number}{archive.name[len(base) :]}" for number in range(2, _MAX_NAMESAKES))
    copies = (StoreCopy(store / name) for name in [archive.name, *numbered])
    copy = next((copy for copy in copies if copy.claim()), None)
    if copy is None:
        return None
    try:
        copy.fill(archive)
    except OSError as error:
        log.warning("Cannot keep a copy of %r in the model store: %s", archive.name, error.strerror)
        copy.delete()
        return None
    return copy


def sweep_copies(store: Path) -> None:
    """Remove what a server left when it was killed in the middle of keeping a copy."""
    with contextlib.suppress(OSError):
        for note in store.glob(f".?*{_NOTE}"):
            copy = StoreCopy(store / note.name[1:].removesuffix(_NOTE))
            if not os.path.lexists(copy.path) and copy.claim():
                copy.delete()


def _note_for(path: Path) -> dict[str, int]:
    status = path.stat()
    return {"format": 1, "size": status.st_size, "modified_ns": status.st_mtime_ns}
