"""The server's side of its crash monitor. That process is started with the first thread worker."""

import contextlib
import faulthandler
import logging
import os
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from pathlib import Path

from app.supervision import evidence, life, monitor
from app.supervision.error_log import ErrorLog
from app.supervision.folders import try_lock
from app.supervision.in_hand import InHand, WorkerNotes
from workers import host
from workers.messages import Request
from workers.pools.monitor import CrashMonitor, GilSample, ThreadInfo
from workers.spec import ModelSpec

log = logging.getLogger("relight")

_RETRY_S = 5.0  # The least time between two starts of the monitor.


class MonitorLink(CrashMonitor):
    def __init__(self, error_log: ErrorLog, state_dir: Path, run_dir: Path | None) -> None:
        """The supervisor's folder stands in where the state folder cannot be written."""
        self.life: Path | None = None  # While it is watching.
        # The store of failures sets these. They say what is kept of a thread's model, and of its requests.
        self.describe: Callable[[ModelSpec, str], bytes] = lambda spec, digest: b""
        self.pack: Callable[[ModelSpec, list[Request]], bytes] = lambda spec, requests: b""
        self._bases = state_dir, run_dir
        self._in_hand: InHand | None = None  # From the first thread worker on.
        folders = [folder / "crashes" for folder in self._bases if folder]
        self._server = monitor.WatchedServer(os.getpid(), threading.get_native_id(), error_log, folders)
        self._threads: dict[int, ThreadInfo] = {}
        self._unsent: set[int] = set()  # Of `_threads`.
        self._suspected: set[str] = set()
        self._lock = threading.Lock()
        self._running: tuple[subprocess.Popen[bytes], Connection, Connection] | None = None
        self._next_start = 0.0

    @contextlib.contextmanager
    def watching(self) -> Iterator[CrashMonitor]:
        evidence.prepare(self._server.folders)
        self._report_last_end()
        faulthandler.enable(2)  # With no thread workers there is nobody to suspect, and the dump is enough.
        if os.getpid() == 1:
            host.exit_on(monitor.END_SIGNAL)
        with life.living(*self._bases) as self.life:
            try:
                yield self
            finally:
                with self._lock:
                    self._next_start = float("inf")
                    self._stop()

    def suspects(self, identity: str) -> bool:
        return identity in self._suspected or evidence.is_suspect(identity, self._server.folders)

    def notes_for(self, thread: int, spec: ModelSpec, digest: str) -> WorkerNotes | None:
        with self._lock:
            try:
                self._in_hand = self._in_hand or InHand()
            except OSError:  # A crash is still explained, but without its requests.
                return None
        pack = partial(self.pack, spec) if spec.keep_failed_requests else None
        return WorkerNotes(self._in_hand, thread, self.describe(spec, digest), pack)

    def note_thread(self, thread: ThreadInfo) -> None:
        with self._lock:
            self._threads[thread.ident] = thread
            self._unsent.add(thread.ident)
            self._send(None)

    def beat(self, busy: Iterable[threading.Thread]) -> GilSample | None:
        if not self._threads or not self._lock.acquire(blocking=False):
            return None
        try:
            self._send([thread.ident for thread in busy])
            return self._hear()
        finally:
            self._lock.release()

    def _send(self, beat: list[int | None] | None) -> None:
        try:
            if self._running is None and time.monotonic() >= self._next_start:
                self._start()
            if self._running is not None:
                connection = self._running[1]
                for ident in list(self._unsent):
                    connection.send(self._threads[ident])
                    self._unsent.remove(ident)
                if beat is not None:
                    connection.send(beat)
        except BlockingIOError:
            pass  # It is behind, and hears the rest with a later beat.
        except OSError as error:
            log.warning("The crash monitor has gone, and will be started again: %s", error)
            self._stop()

    def _hear(self) -> GilSample | None:
        if self._running is None:
            return None
        samples = []
        with contextlib.suppress(OSError, EOFError):  # The connection does not block, so this ends the loop.
            while True:
                samples.append(self._running[1].recv())
        return GilSample(len(samples) * monitor.LOOK_EVERY_S, frozenset().union(*samples))

    def _start(self) -> None:
        self._next_start = time.monotonic() + _RETRY_S
        (connection, their_connection), (their_dumps, dumps) = Pipe(), Pipe(duplex=False)
        in_hand = self._in_hand.descriptor if self._in_hand else None
        with their_connection, their_dumps, self._lock_for_monitor() as lock:
            descriptors = their_connection.fileno(), their_dumps.fileno()
            process = subprocess.Popen(
                [sys.executable, "-m", monitor.__name__, *map(str, descriptors)],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                pass_fds=[*descriptors, *filter(None, (in_hand, lock))],
                cwd=Path(__file__).parents[2],  # From here it finds us, installed or not.
                start_new_session=True,  # Ctrl+C and Ctrl+Z are for the server alone.
            )
            connection.send(self._server._replace(life=self.life, in_hand=in_hand))
        os.set_blocking(connection.fileno(), False)
        faulthandler.enable(dumps.fileno())
        faulthandler.register(monitor.DUMP_SIGNAL, dumps.fileno())
        self._running, self._unsent = (process, connection, dumps), set(self._threads)

    @contextlib.contextmanager
    def _lock_for_monitor(self) -> Iterator[int | None]:
        """The monitor inherits it, so a reader can wait until the monitor has written and gone."""
        with contextlib.ExitStack() as stack:
            lock = None
            with contextlib.suppress(OSError):
                if self.life:
                    lock = os.open(self.life / life.MONITOR_LOCK, os.O_CREAT | os.O_RDWR, 0o600)
                    stack.callback(os.close, lock)
                    try_lock(lock, shared=True)
            yield lock

    def _stop(self) -> None:
        if self._running is not None:
            (process, connection, dumps), self._running = self._running, None
            faulthandler.enable(2)
            faulthandler.unregister(monitor.DUMP_SIGNAL)
            process.kill()
            process.wait()
            connection.close()
            dumps.close()

    def _report_last_end(self) -> None:
        if (end := evidence.take_last_end(self._server.folders)) is None:
            return
        for identity, label, stack, _ in end.suspects:
            self._suspected.add(identity)
            message = "The last server %s while this model was running in a thread"
            log.error(message, end.what, extra={"model": label, "traceback": stack})
        if not end.suspects:
            log.error("The last server %s outside any model", end.what, extra={"traceback": end.stacks})
