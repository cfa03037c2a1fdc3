"""Readers that keep `zipfile` and `tarfile` from taking as much memory as an archive tells them to."""

import bz2
import contextlib
import copy
import io
import lzma
import math
import struct
import tarfile
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

CHUNK_BYTES = 2**20
MAX_HEADER_BYTES = 2**20  # This limits a tar's extended header, which is read into memory.
MAX_GLOBAL_HEADER_BYTES = 2**14  # These apply to a whole tar, and are copied for each entry.
INDEX_BYTES_PER_ENTRY = 256  # This is an average for names and links' targets, which are kept in memory.
MAX_DICTIONARY_BYTES = 2**26  # LZMA keeps this much of its output in memory. `xz -9` uses as much.

_LZMA_HEADER = struct.Struct("<4xBI")  # It has a version and a length, then the options and dictionary size.


class BadArchive(Exception):
    """Completes the sentence "Cannot unpack NAME: "."""


def index_limit(max_entries: int) -> int:
    return CHUNK_BYTES + max_entries * INDEX_BYTES_PER_ENTRY


class ZipSource(io.BufferedReader):
    """`zipfile` takes the whole list of entries in one read, before we could count them."""

    def __init__(self, archive: Path, max_entries: int) -> None:
        super().__init__(io.FileIO(archive))
        self._max_entries = max_entries

    def read(self, size: int | None = -1, /) -> bytes:
        if size is not None and size > index_limit(self._max_entries):
            raise BadArchive(f"its index is too large for {self._max_entries} entries (max_archive_entries)")
        return super().read(size)


@contextlib.contextmanager
def open_zip_member(reader: zipfile.ZipFile, member: zipfile.ZipInfo) -> Iterator[Any]:
    """`zipfile` expands bzip2 and LZMA without any limit, so those are read raw and expanded here."""
    if member.compress_type in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        with reader.open(member) as source:
            yield source
        return
    stored: Any = copy.copy(member)
    stored.compress_type, stored.file_size, stored.CRC = zipfile.ZIP_STORED, member.compress_size, None
    with reader.open(stored) as raw, _expanding(raw, member) as expanded:
        yield _Checked(expanded, member)


def _expanding(raw: IO[bytes], member: zipfile.ZipInfo) -> io.BufferedIOBase:
    if member.compress_type == zipfile.ZIP_BZIP2:
        return bz2.BZ2File(raw)
    if member.compress_type != zipfile.ZIP_LZMA:
        raise BadArchive(f"the compression of {member.filename!r} is not deflate, bzip2 or LZMA")
    options, size = _LZMA_HEADER.unpack(raw.read(_LZMA_HEADER.size).ljust(_LZMA_HEADER.size))
    if (size := min(size, member.file_size)) > MAX_DICTIONARY_BYTES:
        raise BadArchive(f"{member.filename!r} needs an LZMA dictionary of over {MAX_DICTIONARY_BYTES} bytes")
    bits = {"lc": options % 9, "lp": options // 9 % 5, "pb": options // 45}
    filters = [{"id": lzma.FILTER_LZMA1, "dict_size": max(size, 4096), **bits}]
    return lzma.LZMAFile(raw, format=lzma.FORMAT_RAW, filters=filters)


class _Checked:
    """A zip's entry, which ends at its stated size and must match its checksum."""

    def __init__(self, source: io.BufferedIOBase, member: zipfile.ZipInfo) -> None:
        self._source, self._member = source, member
        self._left, self._crc = member.file_size, 0

    def read(self, size: int) -> bytes:
        chunk = self._source.read(min(size, self._left))
        self._left -= len(chunk)
        self._crc = zlib.crc32(chunk, self._crc)
        if not (chunk and self._left) and self._crc != self._member.CRC:
            raise zipfile.BadZipFile(f"the checksum of {self._member.filename!r} is wrong")
        return chunk


class _TarSource:
    """`room` is how much more may be read. One entry can have a chain of headers, and a map of holes."""

    def __init__(self, file: io.BufferedIOBase) -> None:
        self._file, self.seek, self.tell = file, file.seek, file.tell
        self.room: float = 2 * MAX_HEADER_BYTES

    def read(self, size: int) -> bytes:
        self.room -= size
        if self.room < 0:
            raise BadArchive(f"the headers of a tar entry take more than {2 * MAX_HEADER_BYTES} bytes")
        return self._file.read(size)


class _TarHeader(tarfile.TarInfo):
    def _proc_member(self, archive: tarfile.TarFile) -> Any:
        """tarfile's hook for subclasses. Later patch releases of Python no longer call `frombuf`."""
        if self.size < 0 or (not self.isfile() and self.size > MAX_HEADER_BYTES):
            raise BadArchive(f"a tar header claims {self.size} bytes; the limit is {MAX_HEADER_BYTES}")
        return super()._proc_member(archive)  # type: ignore[misc]


def tar_members(file: io.BufferedIOBase) -> Iterator[tuple[tarfile.TarInfo, IO[bytes] | None]]:
    """Each entry of an uncompressed tar, with its contents if it is a file."""
    source: Any = _TarSource(file)
    reader: Any = tarfile.TarFile(fileobj=source, tarinfo=_TarHeader)
    while member := reader.next():
        reader.members.clear()  # It would keep every header that it has read.
        if sum(len(key) + len(value) for key, value in reader.pax_headers.items()) > MAX_GLOBAL_HEADER_BYTES:
            raise BadArchive(f"its global tar headers take more than {MAX_GLOBAL_HEADER_BYTES} bytes")
        source.room = math.inf
        yield member, reader.extractfile(member) if member.isfile() else None
        source.room = 2 * MAX_HEADER_BYTES
