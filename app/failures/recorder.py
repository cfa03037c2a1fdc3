"""A server's use of the store of failures. One thread does all of it, so no request waits for the disk."""

import asyncio
import contextlib
import json
import logging
import os
import queue
import shlex
import threading
import time
from collections.abc import AsyncIterator, Callable, Mapping
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, TypeVar

import anyio

from app.config.settings import Settings
from app.config.state import state_dir
from app.failures import crashes, pending
from app.failures.store import End, Limits, NotFound, Repeats, Store
from app.failures.stored import Document, StoredFailure, timestamp
from app.failures.tables import Damaged, Full, StoreError
from app.supervision import life
from app.supervision.link import MonitorLink
from workers.errors import Unavailable
from workers.failures import Failure, clip, hide_url_secrets
from workers.libraries import installed_versions
from workers.pools.monitor import CrashMonitor
from workers.pools.observer import Incident
from workers.spec import ModelSpec

log = logging.getLogger("relight.failures")

T = TypeVar("T")

UPKEEP_S = 5.0
PAUSE_S = 0.05  # Between two writes, so that a flood is written in groups.
MAX_READS = 100  # Waiting for the thread.
READ_TIMEOUT_S, OVERVIEW_TIMEOUT_S, CLOSE_TIMEOUT_S = 10.0, 1.0, 5.0
OVERVIEW_FAILURES, OVERVIEW_ENDS = 200, 20

_NO_SPACE = "The request was not kept, since the disk was full"


@dataclass(frozen=True)
class Overview:
    server: Document  # When it started, and how those before it ended.
    failures: list[StoredFailure] = field(default_factory=list)
    total: int = 0
    warning: str = ""  # It names a path.


class Recorder:
    """Its public methods are for the event loop."""

    def __init__(
        self, settings: Settings, monitor: CrashMonitor | None, keys: Callable[[], list[bytes]]
    ) -> None:
        """`keys` gives the server's own secrets, and is called from other threads."""
        self.started_at = time.time()
        self._life = monitor.life if isinstance(monitor, MonitorLink) else None
        self.notes_stop = self._life is not None  # Of several processes, only one does.
        self._state_dir = state_dir(settings)
        self._store = Store(self._life.parents[len(life.LIVES.parts)] if self._life else self._state_dir)
        self._limits = limits = Limits(settings.failed_request_retention, settings.max_failed_request_storage)
        self._keys = keys
        if isinstance(monitor, MonitorLink):
            monitor.describe = lambda spec, digest: crashes.describe_model(spec, digest, limits)
            monitor.pack = lambda spec, requests: pending.packed(
                requests, keys(), spec.sequence_headers, limits
            )
        self._pending = pending.Pending()
        self._reads: queue.Queue[tuple[Callable[[Store], Any], Future[Any]]] = queue.Queue(MAX_READS)
        self._work, self._hurry = threading.Event(), threading.Event()
        self._closing = False
        self._unopened: Mapping[str, str] = {}
        self._overview = Overview(self.describe_server([]))

        # The rest are the thread's.
        self._unwritten: list[Repeats] = []
        self._trouble = ""
        self._said: set[str] = set()
        self._upkeep_at = 0.0
        self._overview_of: object = None

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        thread = threading.Thread(target=self._serve, name="failures", daemon=True)
        thread.start()
        try:
            yield
        finally:
            self._closing = True
            self._wake()
            with anyio.CancelScope(shield=True):
                await anyio.to_thread.run_sync(thread.join, CLOSE_TIMEOUT_S)
            if thread.is_alive():
                log.warning("The last failures may be lost, since %s does not answer", self._store.file)

    @property
    def warning(self) -> str:
        """What keeps failures from being stored as they should be, if anything."""
        if self._trouble or (folder := self._store.folder).parent == self._state_dir:
            return self._trouble
        return f"{self._state_dir} cannot be written, so failures are kept in {folder} until relight exits"

    def note(self, incident: Incident) -> None:
        self._pending.add(incident)
        self._work.set()

    def note_unopened(self, causes: Mapping[str, str]) -> None:
        """Models that start-up could not open have no pool to report them. `causes` are by name."""
        for name, cause in causes.items() - self._unopened.items():
            spec = ModelSpec(name=clip(name), version="", model_dir=Path("/"), handler="")
            failure = Failure(kind="load", type="CannotOpen", message=clip(hide_url_secrets(cause)))
            self.note(Incident(spec, failure.identified(spec.label, "", spec.model_dir), (), "", "", {}))
        self._unopened = dict(causes)

    async def read(self, query: Callable[[Store], T], timeout_s: float = READ_TIMEOUT_S) -> T:
        """It sees each failure that this process has noted. Raises StoreError and Unavailable."""
        with contextlib.suppress(queue.Full), anyio.move_on_after(timeout_s):
            answer: Future[T] = Future()
            self._reads.put_nowait((query, answer))
            self._wake()
            return await asyncio.wrap_future(answer)
        raise Unavailable("The store of failures does not answer; its disk may be slow")

    async def overview(self) -> Overview:
        """For a page that asks every second. If the store does not answer, this is its last answer."""
        try:
            await self.read(self._refresh_overview, OVERVIEW_TIMEOUT_S)
        except (StoreError, Unavailable) as error:
            return replace(self._overview, warning=self.warning or str(error))
        return replace(self._overview, warning=self.warning)

    def describe_server(self, ends: list[End]) -> Document:
        def describe(end: End) -> Document:
            return {"time": timestamp(end.time), "how": end.how, "failure": end.failure or None}

        last = next((describe(end) for end in ends if end.time <= self.started_at), None)
        return {
            "startedAt": timestamp(self.started_at),
            "restarted": last is not None,
            "lastEnd": last,
            "ends": list(map(describe, ends[:OVERVIEW_ENDS])),
        }

    def replay_command(self, failure_id: str) -> str:
        return shlex.join(["relight", "replay", failure_id, "--state-dir", str(self._store.folder.parent)])

    def _wake(self) -> None:
        self._hurry.set()
        self._work.set()

    # The rest runs in the thread.

    def _serve(self) -> None:
        if self._life:
            versions = pending.server_versions() | installed_versions()
            life.leave(self._life, life.VERSIONS, json.dumps(versions).encode())
        self._say_once(self.warning)
        while True:
            self._work.clear()
            self._hurry.clear()
            closing, started = self._closing, time.thread_time()
            reads = [self._reads.get() for _ in range(self._reads.qsize())]
            self._try_to_write(closing)
            for query, answer in reads:
                self._answer(query, answer)
            if closing:
                return
            # Checking large requests takes the GIL, and gets a fifth of the time at most.
            self._hurry.wait(max(PAUSE_S, 4 * (time.thread_time() - started)))
            self._work.wait(min(UPKEEP_S, self._limits.retention_s))

    def _write(self, closing: bool) -> None:
        store, limits = self._store, self._limits
        if self._life:
            with contextlib.suppress(OSError):
                os.utime(self._life)  # If nothing sees the server end, this is when it last ran.
        if self._unwritten:  # Meanwhile later repeats are only counted, which takes no more memory.
            self._add([])
        self._unwritten = self._pending.take(self._keys(), limits)
        ends = [End(time.time(), "", "stop")] if closing and self.notes_stop else []
        if ends or self._unwritten:
            self._add(ends)
        for failure in crashes.collect(store, limits):
            tags = {"model": failure.label} if failure.model else {}
            log.info("The end of an earlier server process is stored as failure=%s", failure.id, extra=tags)
        if time.monotonic() >= self._upkeep_at:
            self._upkeep_at = time.monotonic() + min(UPKEEP_S, limits.retention_s)
            store.expire(limits)
            self._trouble = ""
        if self._pending.dropped:
            self._say_once("Some failures were not stored, since too many different ones were waiting")

    def _add(self, ends: list[End]) -> None:
        try:
            self._store.add(self._unwritten, self._limits, ends)
        except Full as error:
            self._say_once(str(error))
            for each in self._unwritten:  # Without its requests, a failure may still fit.
                each.failure.not_kept, each.kept = each.failure.not_kept or _NO_SPACE, ()
            self._store.add(self._unwritten, self._limits, ends)
        self._unwritten, self._trouble, self._overview_of = [], "", None

    def _try_to_write(self, closing: bool) -> None:
        try:
            try:
                self._write(closing)
            except Damaged as error:
                self._start_afresh(error)
                self._write(closing)
        except StoreError as error:
            self._trouble = f"Failures are not being stored. {error}"
            self._say_once(str(error), self._trouble)
        except Exception as error:  # Our own bug. Later failures may still be stored.
            self._unwritten = []
            self._say_once(f"A failure could not be stored: {type(error).__name__}", error=error)

    def _answer(self, query: Callable[[Store], T], answer: Future[T]) -> None:
        if not answer.set_running_or_notify_cancel():
            return
        try:
            try:
                answer.set_result(query(self._store))
            except Damaged as error:
                self._start_afresh(error)
                answer.set_result(query(self._store))
        except Exception as error:
            if isinstance(error, StoreError) and not isinstance(error, NotFound):
                self._say_once(str(error))
            answer.set_exception(error)

    def _start_afresh(self, error: Damaged) -> None:
        self._store.set_aside()
        self._say_once(f"{error}. It is now {self._store.damaged.name}, and a new store is begun")

    def _refresh_overview(self, store: Store) -> None:
        state = store.changed(), time.monotonic() // UPKEEP_S
        if state != self._overview_of:
            page = store.search(limit=OVERVIEW_FAILURES)
            self._overview = Overview(self.describe_server(store.ends()), page.failures, page.total)
            self._overview_of = state

    def _say_once(self, cause: str, message: str = "", error: Exception | None = None) -> None:
        if cause and cause not in self._said:
            self._said.add(cause)
            log.warning("%s", message or cause, exc_info=error)
