"""The SQLite file of failures: its tables, its format, and opening it."""

import contextlib
import sqlite3
from collections.abc import Iterator
from pathlib import Path

FORMAT = 1
LOCK_TIMEOUT_S = 5.0

_TABLES = (
    # `details` is JSON, with the fields of a `StoredFailure` that no query needs.
    """CREATE TABLE failures (
        id TEXT PRIMARY KEY, model TEXT, version TEXT, kind TEXT, type TEXT, first_time REAL, time REAL,
        count INTEGER, location TEXT, message TEXT, traceback TEXT, details TEXT)""",
    # Each id that finds a failure, and the time of that repeat.
    "CREATE TABLE ids (request TEXT, failure TEXT REFERENCES failures ON DELETE CASCADE, time REAL)",
    "CREATE INDEX ids_by_request ON ids (request)",
    "CREATE INDEX ids_by_failure ON ids (failure, time)",
    # The message and the traceback here may quote the requests, and so they go when those do.
    """CREATE TABLE kept (
        failure TEXT REFERENCES failures ON DELETE CASCADE, time REAL, expires REAL, size INTEGER,
        message TEXT, traceback TEXT, requests BLOB)""",
    "CREATE INDEX kept_by_failure ON kept (failure, time)",
    # When a server ended, and its failure unless it was told to stop.
    "CREATE TABLE ends (time REAL, failure TEXT, how TEXT)",
    f"PRAGMA user_version = {FORMAT}",
)


class StoreError(Exception):
    """The store cannot be used. The message names it, and says why."""


class Damaged(StoreError):
    pass


class Full(StoreError):
    pass


@contextlib.contextmanager
def transaction(file: Path, *, write: bool) -> Iterator[sqlite3.Connection]:
    """Raises StoreError. Reading makes no file, and a store that does not exist reads as an empty one.

    There is no write-ahead log: it would keep removed requests, and a reader would need to write.
    """
    try:
        if write:
            file.parent.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            file.parent.mkdir(mode=0o700, exist_ok=True)
            if not file.exists():  # Closing a descriptor would drop the locks of this process's readers.
                file.touch(mode=0o600)  # SQLite gives its journal the same mode.
        name = file if write or (file.exists() and file.stat().st_size) else ":memory:"
        with contextlib.closing(sqlite3.connect(name, timeout=LOCK_TIMEOUT_S, isolation_level=None)) as db:
            db.row_factory = sqlite3.Row
            db.create_function("folded", 1, str.casefold, deterministic=True)
            for pragma in "foreign_keys = ON", "secure_delete = ON":
                db.execute(f"PRAGMA {pragma}")
            if write and not file.stat().st_size:
                db.execute("PRAGMA auto_vacuum = FULL")
            db.execute("BEGIN IMMEDIATE" if write else "BEGIN")
            if (found := db.execute("PRAGMA user_version").fetchone()[0]) > FORMAT:
                raise StoreError(f"{file} has format {found}, from a newer relight; this one reads {FORMAT}")
            for statement in () if found else _TABLES:
                db.execute(statement)
            yield db
            db.execute("COMMIT" if write else "ROLLBACK")
    except OSError as error:
        raise StoreError(f"Cannot use {file}: {error.strerror}") from None
    except (sqlite3.Error, ValueError) as error:
        code = getattr(error, "sqlite_errorname", "")
        # A row that does not hold what was written gives a ValueError, or text that cannot be decoded.
        is_bad_row = not write and (isinstance(error, ValueError) or "decode to UTF-8" in str(error))
        is_bad_file = code.startswith(("SQLITE_CORRUPT", "SQLITE_NOTADB")) or "no such table" in str(error)
        if is_bad_row or is_bad_file:
            raise Damaged(f"{file} is damaged: {str(error).splitlines()[0]}") from None
        kind = Full if code in ("SQLITE_FULL", "SQLITE_IOERR_WRITE") else StoreError
        raise kind(f"Cannot use {file}: {error}") from None
