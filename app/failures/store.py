"""Every query of the store of failures. All of them block, and several processes may run them at once."""

import contextlib
import json
import math
import sqlite3
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from app.failures.kept import MAX_BATCH_BYTES, Kept
from app.failures.stored import StoredFailure
from app.failures.tables import StoreError, transaction

MAX_FAILURES = 1000
MAX_AGE_S = 90 * 86_400  # Since a failure's last repeat.
MAX_IDS, MAX_IDS_OF_ONE = 200_000, 20_000
MAX_KEPT_OF_ONE = 10
MAX_ENDS = 100
MIN_PREFIX = 4
_ROWS_AT_ONCE = 300

GONE = "The request was kept, and has been removed for failed_request_retention or max_failed_request_storage"

_COLUMNS = (
    *("id", "model", "version", "kind", "type", "first_time", "time"),
    *("count", "location", "message", "traceback"),
)
_FROM = """
    FROM failures f LEFT JOIN kept k
    ON k.rowid = (SELECT max(rowid) FROM kept WHERE failure = f.id AND time = f.time AND expires > :now)
"""
_SELECT = f"""
    SELECT f.*, k.message AS whole_message, k.traceback AS whole_traceback,
    (SELECT count(*) FROM kept WHERE failure = f.id AND expires > :now) AS kept {_FROM}
"""
_MATCHES = """
    WHERE :model IN ('', f.model) AND :version IN ('', f.version) AND :kind IN ('', f.kind)
    AND f.time >= :since AND (:request = '' OR f.id IN (SELECT failure FROM ids WHERE request = :request))
    AND (:text = '' OR f.id IN (SELECT failure FROM ids WHERE request = :text) OR instr(folded(
        f.id || ' ' || f.model || '/' || f.version || ' ' || f.kind || ' ' || f.type || ': '
        || coalesce(k.message, f.message) || ' ' || f.location || ' ' || coalesce(k.traceback, f.traceback)
    ), folded(:text)))
"""


class NotFound(StoreError):
    """There is no such failure, or its request was not kept. The message says which, and why."""


class Limits(NamedTuple):
    """For kept requests."""

    retention_s: float
    storage_bytes: int

    @property
    def batch_bytes(self) -> int:
        return min(MAX_BATCH_BYTES, self.storage_bytes)


NO_LIMITS = Limits(math.inf, 2**62)  # Each request still goes when the server that kept it would remove it.


class KeptRow(NamedTuple):
    time: float
    requests: bytes  # From `Kept.to_bytes`.
    message: str  # These two may quote the requests.
    traceback: str
    retention_s: float | None = None  # If another server's limit holds for it.


@dataclass
class Repeats:
    """What there is to add to one failure. Its `count` is added to the stored one."""

    failure: StoredFailure
    ids: Sequence[tuple[str, float]] = ()  # Each request's id, and when it failed.
    kept: Sequence[KeptRow] = ()


@dataclass
class Page:
    failures: list[StoredFailure] = field(default_factory=list)  # The latest first.
    total: int = 0  # That match.


class End(NamedTuple):
    time: float
    failure: str  # Its id. It is empty if the server was told to stop.
    how: str  # "stop", "crash" or "freeze".


class Store:
    """Every method raises StoreError."""

    def __init__(self, state_dir: Path) -> None:
        self.folder = state_dir / "failures"
        self.file = self.folder / "failures.db"
        self.damaged = self.folder / "damaged.db"

    def search(
        self,
        text: str = "",
        *,
        model: str = "",
        version: str = "",
        kind: str = "",
        request: str = "",
        since: float = 0,
        limit: int = MAX_FAILURES,
        offset: int = 0,
    ) -> Page:
        """`text` is a request's id, or is looked for as it stands, in any case. The others match exactly."""
        words = {"text": text, "model": model, "version": version, "kind": kind, "request": request}
        given: dict[str, Any] = {name: _storable(word) for name, word in words.items()}
        given |= {"since": since, "limit": limit, "offset": offset, "now": time.time()}
        with transaction(self.file, write=False) as db:
            rows = db.execute(f"{_SELECT} {_MATCHES} ORDER BY f.time DESC LIMIT :limit OFFSET :offset", given)
            failures = list(map(_failure_from, rows))
            return Page(failures, db.execute(f"SELECT count(*) {_FROM} {_MATCHES}", given).fetchone()[0])

    def get(self, name: str) -> StoredFailure:
        """`name` is a failure's id, the start of only one, or the id of a request that met it."""
        with transaction(self.file, write=False) as db:
            return _find(db, _storable(name))[0]

    def kept(self, name: str) -> Kept:
        """For a request's id, that very request or its batch. For a failure's, the latest that is kept."""
        with transaction(self.file, write=False) as db:
            failure, at = _find(db, _storable(name))
            query = "SELECT requests FROM kept WHERE failure = ? AND expires > ? AND time = coalesce(?, time)"
            if row := db.execute(f"{query} ORDER BY time DESC", (failure.id, time.time(), at)).fetchone():
                return Kept.from_bytes(row[0])
        if failure.kept:
            raise NotFound(f"That request is not kept, but another that met the failure {failure.id} is")
        raise NotFound(failure.not_kept)

    def all_kept(self, failure_id: str) -> list[Kept]:
        """Those of each repeat that has any, the latest first."""
        query = "SELECT requests FROM kept WHERE failure = ? AND expires > ? ORDER BY time DESC"
        with transaction(self.file, write=False) as db:
            return [Kept.from_bytes(row[0]) for row in db.execute(query, (failure_id, time.time()))]

    def ends(self) -> list[End]:
        """How the last servers ended, the latest first."""
        with transaction(self.file, write=False) as db:
            return [End(*row) for row in db.execute("SELECT * FROM ends ORDER BY time DESC")]

    def add(self, repeats: Iterable[Repeats], limits: Limits, ends: Iterable[End] = ()) -> None:
        """Also removes whatever is past a limit."""
        with transaction(self.file, write=True) as db:
            for each in repeats:
                _add(db, each, limits)
            db.executemany("INSERT INTO ends VALUES (?, ?, ?)", ends)
            _trim(db, limits)

    def expire(self, limits: Limits) -> None:
        """Remove what is past a limit."""
        with contextlib.suppress(OSError):
            if self.damaged.stat().st_mtime < time.time() - limits.retention_s:  # It may hold requests.
                self.damaged.unlink()
        if self.changed():
            with transaction(self.file, write=True) as db:
                _trim(db, limits)

    def changed(self) -> tuple[int, ...]:
        """It differs after each write, and is empty if there is no store."""
        with contextlib.suppress(OSError):
            found = self.file.stat()
            return found.st_ino, found.st_size, found.st_mtime_ns
        return ()

    def set_aside(self) -> None:
        """For a damaged store. The next write begins a new one."""
        with contextlib.suppress(OSError):
            self.file.replace(self.damaged)
            Path(f"{self.file}-journal").unlink()


def _storable(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()


def _failure_from(row: sqlite3.Row) -> StoredFailure:
    fields = json.loads(row["details"]) | {name: row[name] for name in (*_COLUMNS, "kept")}
    if row["whole_message"] is not None:
        fields |= {"message": row["whole_message"], "traceback": row["whole_traceback"]}
    elif not fields.get("not_kept"):
        fields["not_kept"] = GONE
    return StoredFailure.model_validate(fields)


def _find(db: sqlite3.Connection, name: str) -> tuple[StoredFailure, float | None]:
    """The failure, and if `name` is a request's id, when that request met it."""
    by_request = "SELECT failure, time FROM ids WHERE request = ? ORDER BY time DESC LIMIT 1"
    by_prefix = "SELECT id, NULL FROM failures WHERE length(?1) >= ?2 AND instr(id, ?1) = 1"
    found = (
        db.execute("SELECT id, NULL FROM failures WHERE id = ?", [name]).fetchall()
        or db.execute(by_request, [name]).fetchall()
        or db.execute(by_prefix, [name, MIN_PREFIX]).fetchall()
    )
    if len(found) != 1:
        several = f"The ids of {len(found)} failures begin with {name}"
        raise NotFound(several if found else f"No failure has the id or the request id {name!r:.200}")
    row = db.execute(f"{_SELECT} WHERE f.id = :id", {"id": found[0][0], "now": time.time()}).fetchone()
    return _failure_from(row), found[0][1]


def _add(db: sqlite3.Connection, repeats: Repeats, limits: Limits) -> None:
    failure = repeats.failure
    fields = failure.model_dump(mode="json", exclude={"kept"})
    row = {name: fields.pop(name) for name in _COLUMNS} | {"details": json.dumps(fields)}
    # Another process may have written a later repeat already.
    latest = ("location", "message", "traceback", "details")
    db.execute(
        f"""INSERT INTO failures VALUES ({", ".join(f":{name}" for name in row)}) ON CONFLICT (id) DO UPDATE
        SET count = count + :count, first_time = min(first_time, :first_time), time = max(time, :time),
        {", ".join(f"{name} = CASE WHEN :time >= time THEN :{name} ELSE {name} END" for name in latest)}""",
        row,
    )
    # Many rows go in one statement, since each statement waits for the GIL beside a busy server.
    for start in range(0, len(repeats.ids), _ROWS_AT_ONCE):
        rows = [(request, failure.id, at) for request, at in repeats.ids[start : start + _ROWS_AT_ONCE]]
        marks = ", ".join(["(?, ?, ?)"] * len(rows))
        db.execute(f"INSERT INTO ids VALUES {marks}", [value for each in rows for value in each])
    for at, requests, message, traceback, retention_s in repeats.kept:
        expires = at + (retention_s or limits.retention_s)
        values = failure.id, at, expires, len(requests), message, traceback, requests
        db.execute("INSERT INTO kept VALUES (?, ?, ?, ?, ?, ?, ?)", values)
    _keep_latest(db, "ids", failure.id, MAX_IDS_OF_ONE)
    _keep_latest(db, "kept", failure.id, MAX_KEPT_OF_ONE)


def _keep_latest(db: sqlite3.Connection, table: str, failure: str, count: int) -> None:
    older = f"SELECT rowid FROM {table} WHERE failure = ? ORDER BY time DESC LIMIT -1 OFFSET ?"
    db.execute(f"DELETE FROM {table} WHERE rowid IN ({older})", (failure, count))


def _trim(db: sqlite3.Connection, limits: Limits) -> None:
    """Whoever has the most gives way, so that a flood pushes out only its own kind."""

    def one(query: str) -> Any:
        return db.execute(query).fetchone()

    now = time.time()
    db.execute("DELETE FROM failures WHERE time < ?", [now - MAX_AGE_S])
    db.execute("DELETE FROM kept WHERE expires <= ? OR time <= ?", (now, now - limits.retention_s))
    db.execute(
        f"DELETE FROM ends WHERE time < (SELECT time FROM ends ORDER BY 1 DESC LIMIT {MAX_ENDS - 1}, 1)"
    )
    for _ in range(one("SELECT count(*) FROM failures")[0] - MAX_FAILURES):
        oldest = "SELECT id, min(time) FROM failures GROUP BY model ORDER BY count(*) DESC, 2"
        db.execute("DELETE FROM failures WHERE id = ?", [one(oldest)[0]])
    while one("SELECT count(*) FROM ids")[0] > MAX_IDS:
        failure, count = one("SELECT failure, count(*) FROM ids GROUP BY failure ORDER BY 2 DESC")
        _keep_latest(db, "ids", failure, count // 2)
    while one("SELECT total(size) FROM kept")[0] > limits.storage_bytes:
        # A failure's only request goes last, and then the oldest goes first.
        order = "CASE WHEN count(*) > 1 THEN total(size) END DESC, min(time)"
        failure, count = one(f"SELECT failure, count(*) FROM kept GROUP BY failure ORDER BY {order}")
        _keep_latest(db, "kept", failure, count - 1)
