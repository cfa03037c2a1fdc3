"""The thread that talks to the database. Calls that gather during one commit share the next."""

import asyncio
import contextlib
import importlib.util
import logging
import queue
import threading
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from app.config.files import read_secret
from app.config.settings import Settings, SettingsError, install_command
from app.config.state import state_dir
from workers import clock
from workers.errors import ServingError, Unavailable

if TYPE_CHECKING:
    from app.jobs.backends import Backend
    from app.jobs.store import Store

log = logging.getLogger("relight.jobs")

T = TypeVar("T")

MAX_CALLS = 10_000  # Waiting for the thread.
MAX_CALLS_IN_A_TRANSACTION = 256
TIMEOUT_S = 60
LOG_AGAIN_AFTER_S = 60


class _Call(NamedTuple):
    work: "Callable[[Store], Any]"
    answer: asyncio.Future[Any]


class Database:
    """Nothing is imported, started or written before the first call. Raises SettingsError."""

    def __init__(self, settings: Settings, on_ended: Callable[[Sequence[str]], None]) -> None:
        """`on_ended` is given the ids of the jobs that a transaction has ended."""
        self._settings = settings
        self._on_ended = on_ended
        self._url = _checked_url(settings)
        self._file = state_dir(settings) / "jobs" / "jobs.db"
        self._calls: queue.SimpleQueue[_Call | None] = queue.SimpleQueue()
        self._thread: threading.Thread | None = None
        self._logged = "", 0.0  # The last cause of a failure that was logged, and when.

    @property
    def is_shared(self) -> bool:
        """Whether other servers may be using it too."""
        return bool(self._url)

    @property
    def may_have_jobs(self) -> bool:
        with contextlib.suppress(OSError):
            return self.is_shared or self._file.exists()
        return False

    async def run(self, work: "Callable[[Store], T]") -> T:
        """Call `work` in a transaction, and return once that is durable. Raises ServingError.

        `work` is called again if its transaction fails for another call's sake.
        """
        loop = asyncio.get_running_loop()
        if self._calls.qsize() >= MAX_CALLS:
            raise Unavailable(f"{MAX_CALLS} calls are waiting for the store of jobs")
        if self._thread is None:
            self._thread = threading.Thread(target=self._serve, args=[loop], name="jobs", daemon=True)
            self._thread.start()
        answer: asyncio.Future[T] = loop.create_future()
        self._calls.put(_Call(work, answer))
        with clock.move_on_after(TIMEOUT_S):
            return await answer
        raise Unavailable(f"The store of jobs has not answered for {TIMEOUT_S} s")

    def close(self, timeout_s: float) -> None:
        """It blocks."""
        if self._thread:
            self._calls.put(None)
            self._thread.join(timeout_s)

    def _serve(self, loop: asyncio.AbstractEventLoop) -> None:
        from app.jobs import backends

        backend = backends.Postgres(self._url) if self._url else backends.Sqlite(self._file)
        with contextlib.closing(backend), contextlib.suppress(RuntimeError):  # The loop may have closed.
            while True:
                taken = [self._calls.get()]
                while len(taken) < MAX_CALLS_IN_A_TRANSACTION and not self._calls.empty():
                    taken.append(self._calls.get())
                if calls := [call for call in taken if call and not call.answer.cancelled()]:
                    loop.call_soon_threadsafe(self._answer, calls, *self._transact(backend, calls))
                if None in taken:
                    return
                del taken, calls  # They hold bodies.

    def _transact(self, backend: "Backend", calls: list[_Call]) -> tuple[list[Any], list[str]]:
        """Each call's value or ServingError, and the jobs that have ended."""
        from app.jobs.backends import explain
        from app.jobs.store import Store

        store = None
        try:
            with backend.transaction() as connection:
                store = Store(connection, self._settings, backend.room)
                values = [_value_of(call, store) for call in calls]
                store.save_totals()
        except Exception as raised:
            # One call may be to blame, as a large one is on a full disk. But if the connection was lost, the
            # commit may have gone through.
            if store and len(calls) > 1 and not getattr(raised, "connection_invalidated", False):
                each = [self._transact(backend, [call]) for call in calls]
                return [values[0] for values, _ in each], [job for _, ended in each for job in ended]
            errors = [explain(raised) for _ in calls]
            self._log(errors[0][1])
            return [error for error, _ in errors], []
        return values, store.ended

    def _answer(self, calls: list[_Call], values: list[Any], ended: list[str]) -> None:
        for call, value in zip(calls, values, strict=True):
            if not call.answer.done():
                (call.answer.set_exception if isinstance(value, ServingError) else call.answer.set_result)(
                    value
                )
        if ended:
            self._on_ended(ended)

    def _log(self, cause: str) -> None:
        last, logged_at = self._logged
        if cause != last or clock.now() - logged_at > LOG_AGAIN_AFTER_S:
            log.error(
                "Cannot use the store of jobs in %s: %s", "job_database" if self._url else self._file, cause
            )
            self._logged = cause, clock.now()


def _value_of(call: _Call, store: "Store") -> Any:
    try:
        return call.work(store)
    except ServingError as refusal:
        return refusal


def _checked_url(settings: Settings) -> str:
    if not (url := read_secret(settings, "job_database")):
        return ""
    from sqlalchemy import exc, make_url

    with contextlib.suppress(exc.ArgumentError, ValueError):
        if make_url(url).drivername in ("postgresql", "postgres", "postgresql+psycopg"):
            if not importlib.util.find_spec("psycopg"):
                raise SettingsError(f"job_database needs PostgreSQL's client: {install_command('postgres')}")
            return url
    raise SettingsError(
        "job_database: expected postgresql://USER:PASSWORD@HOST/DATABASE, or nothing for SQLite in state_dir"
    )
