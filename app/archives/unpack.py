"""Unpack a zip or a tar that nobody has vouched for. It knows nothing of models."""

import functools
import gzip
import lzma
import os
import stat
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import IO

from app.archives.bounded import CHUNK_BYTES, BadArchive, ZipSource, index_limit, open_zip_member, tar_members
from workers.errors import InvalidModel

Checkpoint = Callable[[], None]  # Called often during slow work, which it ends by raising.

MAX_PATH_DEPTH = 100

_DAMAGE = (zipfile.BadZipFile, tarfile.TarError, gzip.BadGzipFile, zlib.error, lzma.LZMAError, EOFError)


@dataclass(frozen=True)
class Limits:
    max_bytes: int  # Unpacked.
    max_entries: int


def keep_going() -> None:
    """The checkpoint of work that nobody interrupts."""


def unpack(
    archive: Path,
    folder: Path,
    limits: Limits,
    checkpoint: Checkpoint = keep_going,
    only: Collection[str] = (),
) -> None:
    """Fill the empty `folder`, or raise InvalidModel. The contents decide the format, not the suffix.

    With `only`, it takes just the files that have one of these names.
    """
    extractor = _Extractor(folder.resolve(), limits, checkpoint, only)
    try:
        _reader_for(archive)(archive, extractor)
        extractor.make_links()
    except _DAMAGE as error:
        raise InvalidModel(f"Cannot unpack {archive.name}: it is damaged or cut short ({error})") from None
    except (BadArchive, NotImplementedError, ValueError) as error:
        raise InvalidModel(f"Cannot unpack {archive.name}: {error}") from None
    except RecursionError:
        raise InvalidModel(f"Cannot unpack {archive.name}: a tar entry has too many headers") from None
    except OSError as error:
        raise InvalidModel(f"Cannot unpack {archive.name}: {error.strerror or error}") from None


def content_root(folder: Path, marker: str) -> Path:
    """`folder`, or its one subfolder if it holds nothing else: a tar wraps its files in one."""
    entries = [path for path in folder.iterdir() if not path.name.startswith((".", "__MACOSX"))]
    if len(entries) == 1 and entries[0].is_dir() and entries[0].name != marker:
        return entries[0].resolve()
    return folder


class _Extractor:
    """Links are made last, so that nothing is ever written through one."""

    def __init__(self, root: Path, limits: Limits, checkpoint: Checkpoint, only: Collection[str]) -> None:
        self._root = root
        self._only = only
        self.limits = limits
        self._checkpoint = checkpoint
        self._bytes = 0
        self._entries = 0
        self._link_bytes = 0
        self._links: dict[Path, str] = {}

    def skips(self, name: str) -> bool:
        return bool(self._only) and name.replace("\\", "/").rpartition("/")[2] not in self._only

    def add_folder(self, name: str) -> None:
        self._new_entry(name).mkdir(exist_ok=True)

    def add_file(self, name: str, source: IO[bytes], mode: int) -> None:
        path = self._new_entry(name)
        path.unlink(missing_ok=True)  # The last of two entries wins, and leaves the first one's hard links.
        with path.open("xb") as target:
            while chunk := self.read(source):
                target.write(chunk)
        if mode & stat.S_IXUSR:
            path.chmod(0o755)

    def add_hard_link(self, name: str, original: str) -> None:
        os.link(self._inside(original), self._new_entry(name))

    def add_link(self, name: str, target: str) -> None:
        self._link_bytes += len(name) + len(target)
        if self._link_bytes > index_limit(most := self.limits.max_entries):
            raise BadArchive(f"its links are too long for {most} entries (max_archive_entries)")
        self._links[self._new_entry(name)] = target

    def make_links(self) -> None:
        for path, target in self._links.items():
            if path.exists():
                raise BadArchive(f"{str(path.relative_to(self._root))!r} is a link and also a file or folder")
            path.symlink_to(target)
        for path, target in self._links.items():  # Only now, since one link may lead through another.
            if not Path(os.path.realpath(path)).is_relative_to(self._root):
                name = str(path.relative_to(self._root))
                raise BadArchive(f"the link {name!r} points outside the archive, to {target!r}")

    def read(self, source: IO[bytes] | gzip.GzipFile) -> bytes:
        """The next chunk. What really comes out is counted, since headers can lie."""
        self._checkpoint()
        chunk = source.read(CHUNK_BYTES)
        self._bytes += len(chunk)
        if self._bytes > self.limits.max_bytes:
            raise BadArchive(f"it holds more than {self.limits.max_bytes} bytes (max_archive_size)")
        return chunk

    def _new_entry(self, name: str) -> Path:
        self._checkpoint()
        self._entries += 1
        if self._entries > self.limits.max_entries:
            raise BadArchive(f"it has more than {self.limits.max_entries} entries (max_archive_entries)")
        path = self._inside(name)
        path.parent.mkdir(parents=True, exist_ok=True)
        return path

    def _inside(self, name: str) -> Path:
        relative = PurePosixPath(name.replace("\\", "/"))  # Some Windows tools write backslashes.
        if relative.is_absolute() or ".." in relative.parts:
            raise BadArchive(f"the path {name!r} leads outside the archive")
        if len(relative.parts) > MAX_PATH_DEPTH:
            raise BadArchive(f"a path is more than {MAX_PATH_DEPTH} folders deep")
        return self._root / relative


def _reader_for(archive: Path) -> Callable[[Path, _Extractor], None]:
    with archive.open("rb") as file:
        head = file.read(512)
    if head.startswith(b"PK"):
        return _read_zip
    if head.startswith(b"\x1f\x8b"):
        return functools.partial(_read_tar, gzipped=True)
    if head[257:262] == b"ustar":
        return functools.partial(_read_tar, gzipped=False)
    if head.lstrip().lower().startswith(b"<!doctype html"):
        raise BadArchive("it is a web page; give the archive's own address, or hf:ORG/NAME for a hub model")
    raise BadArchive("it is neither a zip nor a tar file" if head else "the file is empty")


def _read_zip(archive: Path, extractor: _Extractor) -> None:
    with ZipSource(archive, extractor.limits.max_entries) as file, zipfile.ZipFile(file) as reader:
        for member in reader.infolist():
            name, mode = _zip_name(member), member.external_attr >> 16
            if extractor.skips(name):
                continue
            if name.endswith(("/", "\\")):
                extractor.add_folder(name)
                continue
            if member.flag_bits & 1:
                raise BadArchive(f"{name!r} is encrypted")
            with open_zip_member(reader, member) as source:
                if stat.S_ISLNK(mode):
                    extractor.add_link(name, os.fsdecode(source.read(CHUNK_BYTES)))
                else:
                    extractor.add_file(name, source, mode)


def _zip_name(member: zipfile.ZipInfo) -> str:
    """macOS writes UTF-8 names without the flag that says so."""
    try:
        return member.filename if member.flag_bits & 0x800 else member.filename.encode("cp437").decode()
    except UnicodeError:
        return member.filename


def _read_tar(archive: Path, extractor: _Extractor, *, gzipped: bool) -> None:
    with gzip.open(archive) if gzipped else archive.open("rb") as file:
        for member, source in tar_members(file):
            if extractor.skips(member.name):
                while source is not None and extractor.read(source):  # It still counts against the limit.
                    pass
            elif member.isdir():
                extractor.add_folder(member.name)
            elif member.issym():
                extractor.add_link(member.name, member.linkname)
            elif member.islnk():
                extractor.add_hard_link(member.name, member.linkname)
            elif source is not None:
                extractor.add_file(member.name, source, member.mode)
            else:
                raise BadArchive(f"{member.name!r} is a device or a pipe")
        # gzip's checksum comes after the tar's end, and is all that would reveal damaged weights.
        while extractor.read(file):
            pass
