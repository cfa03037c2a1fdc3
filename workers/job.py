"""A request on its way through a pool."""

import threading
from collections.abc import Callable, Iterable
from functools import cache
from typing import Any

import anyio.lowlevel

from workers import clock
from workers.errors import ClientLeft, ServingError
from workers.messages import Reply, Request

MAX_UNREAD_BYTES = 2**20  # Of a stream. Past it, the handler waits for the client.
_MAX_QUOTED_BYTES = 1000  # Of a last piece that has an error's status.
_PIECE_OVERHEAD = 256  # So that tiny pieces also fill the allowance.
_PIECES_IN_A_TURN = 64  # Thousands may have gathered, and other requests need the event loop in between.


@cache
def _event_class() -> type[anyio.Event]:
    """`anyio.Event()` looks for the running backend each time, which is four fifths of what it costs."""
    return type(anyio.Event())


class Job:
    """Ends exactly once: with its last reply, or with an error. Event loop only, unless a method says."""

    on_change: Callable[[Any], None] | None = None  # If set, it gets this job at each piece, and at the end.

    def __init__(self, request: Request, on_done: Callable[["Job"], None]) -> None:
        self.request = request
        self.low = request.low_priority and request.low  # Most requests are spared the call.
        self.arrived = clock.now()
        self.size = 0
        for field in request.fields:
            self.size += len(field.data)
        self.queued = False  # Guarded by the queue's lock.
        self.requeues = 0
        self.group: object = None  # After a worker's death, it is batched only with the jobs that share this.
        self.queue_s = self.handler_s = 0.0
        self.status = 0  # Of its first piece, once it has one.
        self.done = False
        self.error: ServingError | None = None
        self.on_cancel: Callable[[], object] | None = None  # Tells whoever runs it that it has ended early.
        self._on_done = on_done
        self._replies: list[Reply] = []
        self._waiter: anyio.Event | None = None
        # Each count has one writer, so neither needs a lock.
        self._bytes_sent = self._bytes_read = 0
        self._room: threading.Event | None = None

    @property
    def streaming(self) -> bool:
        """Whether a piece has gone out. Such a job is never run again."""
        return self._room is not None

    @property
    def unread_reply(self) -> Reply | None:
        """The newest reply or piece that the client has yet to take."""
        return self._replies[-1] if self._replies else None

    def deliver(self, reply: Reply) -> None:
        """Ignored once the job is done: an overdue worker may still finish."""
        if self.done:
            return
        self.status = self.status or reply.status
        if reply.status >= 400 > self.status:  # The client has been told that all is well.
            said = reply.body[:_MAX_QUOTED_BYTES].decode(errors="replace")
            message = f"The handler ended its stream with status {reply.status}: {said}".removesuffix(": ")
            self.fail(ServingError(message, status=reply.status))
        else:
            self._replies.append(reply)
            self.done = not reply.more
            self.changed()

    def fail(self, error: ServingError) -> None:
        if not self.done:
            self.error, self.done = error, True
            self.changed()
            if self.on_cancel is not None:
                self.on_cancel()

    def abandon(self) -> None:
        """Nobody waits any longer. A queued job gives up its place; a handler can ask."""
        if not self.done:
            self.fail(ClientLeft())

    async def next_reply(self) -> Reply:
        """The reply, or its next piece. Cancelling the wait abandons the job."""
        try:
            if self._replies and len(self._replies) % _PIECES_IN_A_TURN == 0:
                await anyio.lowlevel.checkpoint()
            while not self._replies:
                if self.error is not None:
                    raise self.error
                self._waiter = _event_class()()
                await self._waiter.wait()
        except BaseException:
            self.abandon()
            raise
        return self.take_reply()

    def take_reply(self) -> Reply:
        """The oldest piece that has not been read. There must be one."""
        reply = self._replies.pop(0)
        if self._room is not None:
            self._bytes_read += len(reply.body) + _PIECE_OVERHEAD
            self._room.set()
        return reply

    def wait_for_room(self, piece: Reply, timeout_s: float) -> bool:
        """Block until the client is ready for `piece`; false if it reads nothing in time. Worker only."""
        room = self._room = self._room or threading.Event()
        while self._bytes_sent - self._bytes_read > MAX_UNREAD_BYTES and not self.done:
            if not room.wait(timeout_s):
                return False
            room.clear()
        self._bytes_sent += len(piece.body) + _PIECE_OVERHEAD
        return True

    def changed(self) -> None:
        """Called after each piece, and at the end."""
        if self.done:
            self._on_done(self)
            if self._room is not None:
                self._room.set()
        if self._waiter is not None:
            self._waiter.set()
        if self.on_change is not None:
            self.on_change(self)


def for_clients(jobs: Iterable[Job]) -> list[Job]:
    """Those that are not background requests."""
    return [job for job in jobs if not job.request.background]


def online(jobs: Iterable[Job]) -> list[Job]:
    """Those that are neither low-priority nor background requests."""
    return [job for job in jobs if not (job.low or job.request.background)]
