"""All that differs between SQLite and PostgreSQL: how to connect, how to lock, and what a full disk says."""

import abc
import contextlib
import errno
import fcntl
import math
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from sqlalchemy import URL, Connection, Engine, create_engine, event, exc, make_url

from app.jobs import tables
from app.jobs.job import StorageFull
from workers.errors import ServingError, Unavailable

RESERVE_BYTES = 2**28  # Of the disk, for the replies of the jobs in hand. A small disk keeps a tenth.

_PRAGMAS = (
    "auto_vacuum = FULL",  # The space of a removed job goes back to the disk.
    "secure_delete = FAST",
    "journal_mode = WAL",
    f"journal_size_limit = {2**22}",
    "synchronous = FULL",
    "fullfsync = ON",  # On macOS, fsync alone leaves the data in the drive's cache.
)
# One transaction runs at a time, as in SQLite. A replica that freezes inside one loses its connection.
_POSTGRES_LOCK = """
    SELECT set_config('idle_in_transaction_session_timeout', '10s', true),
    set_config('lock_timeout', '20s', true), pg_advisory_xact_lock(hashtext('relight_jobs'))
"""
_POSTGRES_DEFAULTS = {"connect_timeout": "5", "tcp_user_timeout": "15000", "keepalives_idle": "10"}


class Backend(abc.ABC):
    """Its methods block, and one thread calls them."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._is_set_up = False

    @contextlib.contextmanager
    def transaction(self) -> Iterator[Connection]:
        """No other server's runs beside it. It is durable once the block has ended."""
        if not self._is_set_up:
            with self._locked() as connection:
                tables.set_up(connection)
            self._is_set_up = True
        with self._locked() as connection:
            yield connection

    def room(self) -> float:
        """How many bytes new jobs may take, as far as the disk is concerned."""
        return math.inf

    def close(self) -> None:
        self._engine.dispose()

    @abc.abstractmethod
    def _begin(self, connection: Connection) -> None:
        """Take the lock that lasts for one transaction."""

    @contextlib.contextmanager
    def _locked(self) -> Iterator[Connection]:
        with self._engine.begin() as connection:
            self._begin(connection)
            yield connection


class Sqlite(Backend):
    def __init__(self, file: Path) -> None:
        super().__init__(create_engine(URL.create("sqlite", database=str(file)), hide_parameters=True))
        self._file = file
        self._lock: IO[bytes] | None = None
        self._is_tight = False

        @event.listens_for(self._engine, "connect")
        def configure(connection: Connection, _: object) -> None:
            for pragma in _PRAGMAS:
                connection.execute(f"PRAGMA {pragma}")  # type: ignore[call-overload]  # It is the driver's.

    @contextlib.contextmanager
    def transaction(self) -> Iterator[Connection]:
        if not self._lock:
            self._take_file()
        with super().transaction() as connection:
            yield connection

    def room(self) -> float:
        disk = shutil.disk_usage(self._file.parent)
        # What is in the write-ahead log has yet to be copied to the file itself.
        room = disk.free - min(RESERVE_BYTES, disk.total // 10) - os.path.getsize(f"{self._file}-wal")
        self._is_tight = room < RESERVE_BYTES
        return room

    def close(self) -> None:
        super().close()
        if self._lock:
            self._lock.close()

    def _take_file(self) -> None:
        """Two servers that share a state folder by chance may have different models under one name."""
        self._file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with contextlib.ExitStack() as undo:
            lock = undo.enter_context(self._file.with_suffix(".lock").open("ab"))
            try:
                fcntl.lockf(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)  # Unlike flock's, no fork inherits this.
            except (BlockingIOError, PermissionError):
                raise Unavailable(
                    "Another server keeps its jobs in the same state folder; give each its own state_dir"
                ) from None
            self._file.touch(mode=0o600)  # SQLite gives its other files the same mode.
            undo.pop_all()
        self._lock = lock

    def _begin(self, connection: Connection) -> None:
        if self._is_tight:  # The log keeps its largest size, and so would hide that jobs have been removed.
            with contextlib.suppress(exc.OperationalError):
                connection.exec_driver_sql("PRAGMA wal_checkpoint(TRUNCATE)")
        connection.exec_driver_sql("BEGIN IMMEDIATE")


class Postgres(Backend):
    def __init__(self, address: str) -> None:
        url = make_url(address)
        url = url.set(drivername="postgresql+psycopg", query=_POSTGRES_DEFAULTS | dict(url.query))
        options = {"pool_pre_ping": True, "hide_parameters": True, "isolation_level": "READ COMMITTED"}
        super().__init__(create_engine(url, **options))

    def _begin(self, connection: Connection) -> None:
        connection.exec_driver_sql(_POSTGRES_LOCK)


def explain(error: Exception) -> tuple[ServingError, str]:
    """What a client is told of a failed transaction, and the cause for the log."""
    if isinstance(error, ServingError):
        return error, error.message
    cause = error.orig if isinstance(error, exc.DBAPIError) else error
    said = f"{type(cause).__name__}: {' '.join(str(cause).split())}"
    if (
        getattr(cause, "errno", None) in (errno.ENOSPC, errno.EDQUOT)
        or getattr(cause, "sqlite_errorname", "") == "SQLITE_FULL"
        or getattr(cause, "sqlstate", "") == "53100"
    ):
        return StorageFull("The disk that holds the jobs is full"), said
    return Unavailable("The store of jobs cannot be used just now; the server's log has the cause"), said
