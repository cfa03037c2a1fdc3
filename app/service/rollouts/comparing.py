"""Keeping a live reply and its shadow's until both have ended, and comparing them in a thread."""

import itertools
import logging
import reprlib
import time
from collections.abc import Collection
from typing import Any, Literal, NamedTuple

import anyio
import anyio.to_thread

from app.config.split import Split
from app.service.concurrency import MAX_INLINE_BYTES
from app.service.rollouts.differences import Comparer, Difference
from app.service.rollouts.replies import Reader, TooManyValues
from workers.errors import ClientLeft, ServingError
from workers.job import Job
from workers.messages import Reply

log = logging.getLogger("relight")

MAX_REPLY_BYTES = 4 * 2**20
MAX_HELD_BYTES = 64 * 2**20  # Of all the replies that wait for their other half, or for the thread.
MAX_WAITING = 256  # Pairs that wait for the thread.
MAX_DIFFERENCES = 10_000  # In one pair. The largest is chosen from these, and the rest is not read.
MAX_SHOWN_CHARS = 100  # Of a value or a key.
MAX_SHOWN_DEPTH = 16
TURN_S = 0.0003  # Python would let the thread keep the GIL for 5 ms each time that the event loop wants it.
REST_PER_WORK, MAX_REST_S = 3, 0.1  # So it has about a quarter of the time at most.

_PIECE_OVERHEAD = 128

# Any but the first two is the reason why a pair was not compared.
Result = Literal[
    "same", "different", "skipped", "client_left", "both_failed", "too_large", "busy", "unreadable"
]


class Verdict(NamedTuple):
    result: Result
    largest: Difference | None = None  # Its values are short scalars.


class Recording:
    """One job's reply, as it comes. It only watches: whoever submitted the job still reads it."""

    def __init__(self, job: Job | ServingError, comparisons: "Comparisons") -> None:
        """An error is the refusal that came in place of a job."""
        self.pieces: list[Reply] = []
        self.size = self.status = 0
        self.taken_s: float | None = None
        self.dropped: Result | None = None  # Why its pieces are not kept.
        self.ended = anyio.Event()
        self._started, self._comparisons = time.monotonic(), comparisons
        if isinstance(job, ServingError):
            self.status = job.status
        elif job.done:
            self._note(job)
        else:
            job.on_change = self._note

    def drop(self, why: Result) -> None:
        self._comparisons.held_bytes -= self.size
        self.pieces, self.size, self.dropped = [], 0, why

    def _note(self, job: Job) -> None:
        if not (self.dropped or job.error) and (piece := job.unread_reply):
            self.pieces.append(piece)
            self.size += (size := len(piece.body) + _PIECE_OVERHEAD)
            self._comparisons.held_bytes += size
            if self.size > MAX_REPLY_BYTES:
                self.drop("too_large")
            elif self._comparisons.held_bytes > MAX_HELD_BYTES:
                self.drop("busy")
        if job.done:
            self.status = job.error.status if job.error else job.status
            self.taken_s = time.monotonic() - self._started
            self.ended.set()


class Comparisons:
    """One pair is compared at a time. Event loop only."""

    def __init__(self) -> None:
        self.held_bytes = 0
        self._waiting = 0
        self._limiter = anyio.CapacityLimiter(1)
        self._has_logged = False

    async def verdict(
        self, live: Recording, shadow: Recording, split: Split, aliases: Collection[tuple[str, str]]
    ) -> Verdict:
        """Both have ended."""
        if found := by_status(live.status, shadow.status):
            return found
        if dropped := live.dropped or shadow.dropped:
            return Verdict(dropped)
        if live.size <= MAX_INLINE_BYTES and _are_equal(live.pieces, shadow.pieces):
            return Verdict("same")
        if self._waiting >= MAX_WAITING:
            return Verdict("busy")
        self._waiting += 1
        try:
            return await anyio.to_thread.run_sync(
                compare,
                live.pieces,
                shadow.pieces,
                split,
                aliases,
                abandon_on_cancel=True,
                limiter=self._limiter,
            )
        except Exception:  # A handler may answer with anything, and no answer may end the shadows' task.
            if not self._has_logged:
                log.exception("Cannot compare a shadow's reply. Any more like it are only counted")
            self._has_logged = True
            return Verdict("unreadable")
        finally:
            self._waiting -= 1


def by_status(live: int, shadow: int) -> Verdict | None:
    """None if the bodies decide. Those of errors do not, since they name the version and the request."""
    if live == ClientLeft.status:
        return Verdict("client_left")
    if min(live, shadow) >= 500:
        return Verdict("both_failed")
    if live != shadow:
        return Verdict("different", Difference((), "status", live, shadow))
    return Verdict("same") if live >= 400 else None


def compare(
    live: list[Reply], shadow: list[Reply], split: Split, aliases: Collection[tuple[str, str]] = ()
) -> Verdict:
    """It blocks, and lets go of the GIL after every `TURN_S`."""
    if _are_equal(live, shadow):
        return Verdict("same")
    pause = _Turns().pause
    ignore = {*split.ignore, "cached_tokens"}  # A generator reports what its cache happened to hold.
    comparer = Comparer(split.tolerance, split.min_cosine, ignore, aliases=aliases, pause=pause)
    try:
        found = comparer.differences(Reader(pause).value_of(live), Reader(pause).value_of(shadow))
        largest = max(itertools.islice(found, MAX_DIFFERENCES), key=rank, default=None)
    except (TooManyValues, RecursionError):
        return Verdict("too_large")
    finally:
        pause()
    return Verdict("different", _shortened(largest)) if largest else Verdict("same")


def rank(difference: Difference) -> float:
    """What cannot be measured, such as another label or status, is larger than any gap."""
    return float("inf") if difference.amount is None else difference.amount


class _Turns:
    def __init__(self) -> None:
        self._begin()

    def _begin(self) -> None:
        self._ends, self._worked_s = time.perf_counter() + TURN_S, time.thread_time()

    def pause(self) -> None:
        if time.perf_counter() > self._ends:
            time.sleep(min(REST_PER_WORK * (time.thread_time() - self._worked_s), MAX_REST_S))
            self._begin()


def _are_equal(live: list[Reply], shadow: list[Reply]) -> bool:
    return len(live) == len(shadow) and all(a.body == b.body for a, b in zip(live, shadow, strict=True))


def _shortened(found: Difference) -> Difference:
    one, other = found.one, found.other
    if found.kind == "length":
        one, other = len(one), len(other)
    elif type(one) is type(other) and isinstance(one, str | bytes):  # They are shown from where they part.
        start = max(_alike_until(one, other) - MAX_SHOWN_CHARS // 4, 0)
        one, other = ("..." * bool(start) + _shown(each[start:]) for each in (one, other))
    path = tuple(_shown(step) for step in found.path[:MAX_SHOWN_DEPTH])
    return found._replace(path=path, one=_shown(one), other=_shown(other))


def _alike_until(one: Any, other: Any) -> int:
    at = 0
    for step in 2**14, 2**7, 1:
        while at < len(one) and one[at : at + step] == other[at : at + step]:
            at += step
    return at


def _shown(value: Any) -> Any:
    """A scalar that JSON can hold."""
    if value is None or (isinstance(value, int | float) and abs(value) < 2**63):
        return value
    if isinstance(value, bytes):
        value = value[: 4 * MAX_SHOWN_CHARS + 4].decode(errors="backslashreplace")
    text = value if isinstance(value, str) else reprlib.repr(value)
    text = text if len(text) <= MAX_SHOWN_CHARS else f"{text[: MAX_SHOWN_CHARS - 3]}..."
    return text.encode(errors="backslashreplace").decode()
