"""A model's scratch folder, filled again when something cleans the temporary folder under the server."""

import contextlib
import hashlib
import os
from collections.abc import Callable
from pathlib import Path

from app.sources.scratch import Scratch
from workers.errors import InvalidModel


class Unpacked:
    """`fill` puts the same files into another empty folder. All of it blocks."""

    def __init__(self, folder: Path, scratch: Scratch, fill: Callable[[Path], object]) -> None:
        self._folder = folder
        self._scratch = scratch
        self._fill = fill
        self._entries = sorted(path.relative_to(folder) for path in folder.rglob("*"))  # Parents come first.
        # No handler opens its manifest again, so a cleaner that goes by age takes that file first.
        self._manifest = [path for path in self._entries if path.name == "MANIFEST.json"][:1]

    def restore(self, thorough: bool) -> bool:
        """Put back what is missing, and leave the rest. True if the folder itself had to be made again."""
        had_vanished = not self._folder.exists()
        looked_for = self._entries if thorough else self._manifest
        if had_vanished or not all(os.path.lexists(self._folder / entry) for entry in looked_for):
            with contextlib.ExitStack() as temporary:
                self._fill(fresh := self._scratch.new_folder(temporary))
                self._scratch.ensure(self._folder)
                for entry in self._entries:
                    if os.path.lexists(fresh / entry) and not os.path.lexists(self._folder / entry):
                        (fresh / entry).rename(self._folder / entry)
        return had_vanished


def fingerprint(archive: Path, *, by_content: bool = False) -> object:
    """A download is a new file each time, so only its content can show that it is the same."""
    if by_content:
        with archive.open("rb") as file:
            return hashlib.file_digest(file, "sha256").digest()
    return archive.stat().st_size, archive.stat().st_mtime_ns


def require_same(archive: Path, earlier: object) -> None:
    """Refuse an archive that has changed: a name and version must keep meaning the same model."""
    if fingerprint(archive, by_content=isinstance(earlier, bytes)) != earlier:
        raise InvalidModel(f"{archive.name} has changed since it was unpacked; register the model again")
