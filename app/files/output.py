"""A run's files. All of it blocks.

Rows are appended to OUTPUT.partial, and OUTPUT appears only when it is whole. The hidden .OUTPUT.run is the
lock and the record: its first line says what the run is, and a second what it came to. Each step is ordered
so that the same command can go on after a kill between any two.
"""

import contextlib
import errno
import fcntl
import json
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from app.archives.unpack import Checkpoint
from app.files import values
from app.files.digests import digest_of
from app.files.errors import Refused, Stopped
from app.files.inputs import format_of, require_pyarrow
from app.files.scoring import Scored
from workers.formats import codec

Identity = dict[str, dict[str, Any]]  # By subject, such as "The input", and then by a name for each fact.

_MARK = b'{"relight run": 1'
_FIRST_ROW = b'{"index":0,'
_NO_LINKS = (errno.EPERM, errno.EOPNOTSUPP, errno.ENOSYS, errno.EMLINK)


class Totals(NamedTuple):
    rows: int = 0
    failed: int = 0


def is_of_a_run(file: Path) -> bool:
    """Whether a run writes this file, or has written it."""
    return os.path.exists(_record_of(file.with_name(file.name.removesuffix(".partial"))))


class Output:
    """Usable inside `locked()`. Its methods raise RunError."""

    def __init__(self, path: Path) -> None:
        self.path, self.totals = path, Totals()
        self.is_parquet = format_of(path) == "parquet"
        if path.is_dir() or not (self.is_parquet or format_of(path) == "jsonl"):
            raise Refused(f"The output is a file whose name ends in .jsonl or .parquet, and {path} is not")
        if self.is_parquet:
            require_pyarrow()
        self.partial = path.with_name(f"{path.name}.partial")
        self._record, self._converted = _record_of(path), path.with_name(f".{path.name}.converted")
        self._rows_fd: int | None = None

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        if not self._record.exists():
            self._require_absent(self.path, self.partial)
        with self._writing():
            self._record_fd = self._lock()
        try:
            self._entries = self._read_record()
            yield
        finally:
            if self._rows_fd is not None:
                os.close(self._rows_fd)
            with contextlib.suppress(OSError):  # An empty record binds nobody.
                if not os.fstat(self._record_fd).st_size:
                    self._record.unlink()
            os.close(self._record_fd)

    def compare(self, identity: Identity) -> None:
        """Refuse to go on with a run that differs. One that has left no rows binds nobody."""
        has_rows = self._has_rows()
        if not self._entries or not (has_rows or os.path.lexists(self.path)):
            self._require_absent(self.path, *([] if self._entries else [self.partial]))
            return
        for subject, facts in json.loads(json.dumps(identity)).items():
            earlier = self._entries[0].get(subject, {})
            # A new fact is a file that has appeared, which the handler itself may have written.
            if changed := [name for name in earlier if earlier[name] != facts.get(name)]:
                left = self.path if os.path.lexists(self.path) else self.partial
                raise Refused(
                    f"{subject} changed since {left} was begun: {', '.join(changed[:5])}. "
                    f"Undo that, choose another output, or delete {left} to start again"
                )

    def is_finished(self, checkpoint: Checkpoint) -> bool:
        """If so, `totals` are the whole run's."""
        if not os.path.lexists(self.path):
            return False
        ending = self._entries[-1] if self._entries else {}
        with self._writing():
            if not (self.path.is_file() and ending.get("digest") == digest_of(self.path, checkpoint)):
                self._require_absent(self.path)
            self._remove_leftovers()
        self.totals = Totals(ending["rows"], ending["failed"])
        return True

    def resume(self, identity: Identity, checkpoint: Checkpoint) -> None:
        """Keep the rows that are whole, and drop what follows them. `totals` then count those rows."""
        with self._writing():
            if self._has_rows():
                size = self._count_rows(checkpoint)
            else:
                size, self._entries = 0, []
                self._add_entry({"relight run": 1, **identity})
            self._rows_fd = os.open(
                self.partial, os.O_WRONLY | os.O_APPEND | os.O_CREAT | os.O_NOFOLLOW, 0o666
            )
            os.ftruncate(self._rows_fd, size)

    def write(self, rows: list[Scored]) -> None:
        assert self._rows_fd is not None
        done, failed = self.totals
        lines = [self._line(index, row) for index, row in enumerate(rows, done)]
        try:
            _write_all(self._rows_fd, b"".join(lines))
        except OSError as error:
            raise Stopped(f"Cannot write {self.partial}: {error.strerror}") from None
        self.totals = Totals(done + len(rows), failed + sum(bool(row.answer.error) for row in rows))

    def finish(self, convert: Callable[[Path, Path], None] | None, checkpoint: Checkpoint) -> None:
        """`convert` writes its second file from the rows in its first."""
        assert self._rows_fd is not None
        with self._writing():
            if not (self.partial.exists() and os.path.samestat(os.fstat(self._rows_fd), self.partial.stat())):
                raise Stopped(f"{self.partial} was removed during the run")
            whole = self._converted if convert else self.partial
            try:
                if convert:
                    convert(self.partial, whole)
                with whole.open("rb") as file:
                    os.fsync(file.fileno())
                del self._entries[1:]
                self._add_entry({"digest": digest_of(whole, checkpoint), **self.totals._asdict()})
                self._publish(whole)
            finally:
                self._converted.unlink(missing_ok=True)
            self._remove_leftovers()

    def discard(self) -> None:
        """Leave nothing behind, so that a corrected command starts afresh."""
        with self._writing():
            self.partial.unlink(missing_ok=True)
            os.ftruncate(self._record_fd, 0)

    def _line(self, index: int, row: Scored) -> bytes:
        answer, kept = row.answer, b""
        if row.kept:
            data = values.for_output(row.kept)
            kept = b'"kept":%b,' % data if self.is_parquet else data[1:-1] + b","
        if answer.error:
            error = answer.error.encode(errors="backslashreplace").decode()
            return b'{"index":%d,%b"error":%b}\n' % (index, kept, codec.compact(error))
        name = b"bytes" if answer.is_binary and self.is_parquet else b"output"
        return b'{"index":%d,%b"%b":%b}\n' % (index, kept, name, answer.output)

    def _has_rows(self) -> bool:
        if not os.path.lexists(self.partial):
            return False
        with self._writing(), self.partial.open("rb") as file:
            start = file.read(len(_FIRST_ROW))
        if not _FIRST_ROW.startswith(start.rstrip(b"\0")):
            self._require_absent(self.partial)
        return bool(start)

    def _count_rows(self, checkpoint: Checkpoint) -> int:
        """Returns their size. A kill may tear the last line, and a power cut may leave zeros in any."""
        rows = failed = size = 0
        with self.partial.open("rb") as file:
            for line in file:
                if not (line.startswith(b'{"index":%d,' % rows) and line.endswith(b"}\n")) or 0 in line:
                    break
                if line.find(b'"error":') >= 0:
                    try:
                        failed += "error" in codec.loads(line)
                    except ValueError:
                        break
                rows, size = rows + 1, size + len(line)
                if rows % 4096 == 0:
                    checkpoint()
        self.totals = Totals(rows, failed)
        return size

    def _lock(self) -> int:
        while True:
            fd = os.open(self._record, os.O_RDWR | os.O_APPEND | os.O_CREAT | os.O_NOFOLLOW, 0o666)
            try:
                fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                os.close(fd)
                raise Refused(f"Another run is writing {self.path}") from None
            if os.fstat(fd).st_nlink:  # Otherwise the run that held it has just removed it.
                return fd
            os.close(fd)

    def _read_record(self) -> list[dict[str, Any]]:
        data = self._record.read_bytes()
        with contextlib.suppress(ValueError):
            if _MARK.startswith(data[: len(_MARK)]):
                return [json.loads(line) for line in data.split(b"\n")[:-1]]  # What follows is torn.
        raise Refused(f"{self._record} is not the record of a run. Move it, or choose another output")

    def _add_entry(self, entry: dict[str, Any]) -> None:
        os.ftruncate(self._record_fd, sum(len(_as_line(each)) for each in self._entries))
        _write_all(self._record_fd, _as_line(entry))
        os.fsync(self._record_fd)
        self._entries.append(entry)

    def _publish(self, whole: Path) -> None:
        """Unlike renaming, linking fails if another program has taken the name meanwhile."""
        try:
            os.link(whole, self.path)
        except OSError as error:
            self._require_absent(self.path)
            if error.errno not in _NO_LINKS:
                raise
            whole.rename(self.path)

    def _remove_leftovers(self) -> None:
        self._converted.unlink(missing_ok=True)
        self.partial.unlink(missing_ok=True)

    def _require_absent(self, *paths: Path) -> None:
        for path in filter(os.path.lexists, paths):
            raise Refused(f"{path} exists, and is not what this run wrote. Move it, or choose another output")

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise Stopped(f"Cannot write {self.path}: {error.strerror or error}") from None


def _record_of(output: Path) -> Path:
    return output.with_name(f".{output.name}.run")


def _as_line(entry: dict[str, Any]) -> bytes:
    return json.dumps(entry).encode() + b"\n"


def _write_all(fd: int, data: bytes) -> None:
    while data:
        data = data[os.write(fd, data) :]
