"""A call on which both sides stream. Each request is answered by itself, so one that fails ends nothing."""

import contextlib
from collections.abc import Awaitable, Callable

import anyio

from app.api.grpc.calls import Rpc
from app.api.grpc.schema import Fields, Message
from app.tracing.records import current_record
from workers.errors import BadRequest, ClientLeft, ServingError, Unavailable

MAX_UNANSWERED = 32  # Requests of one call. Past it nothing more is read, and the client waits.


class Duplex:
    """Requests in one lane run one after another, in order. Lanes overlap, so they can share a batch.

    `lane_of` gives None for a request that need not wait for any other. `answer` sends the replies to a
    request, and is given its id. `refusal` is the reply to one that failed, or to None for an unreadable one.
    """

    def __init__(
        self,
        call: Rpc,
        *,
        lane_of: Callable[[Message], str | None],
        answer: Callable[[Rpc, Message, str], Awaitable[None]],
        refusal: Callable[[Message | None, ServingError], Fields],
    ) -> None:
        self._call = call
        self._lane_of = lane_of
        self._answer = answer
        self._refusal = refusal
        self._room = anyio.Semaphore(MAX_UNANSWERED)
        self._last_answered: dict[str, anyio.Event] = {}  # By lane, while it has a request.

    async def run(self) -> None:
        """Until the client has sent its last or the server closes, and all that was read is answered."""
        async with anyio.create_task_group() as self._tasks, anyio.create_task_group() as reading:
            reading.start_soon(self._cancel_on_closing, reading.cancel_scope)
            finished = False
            await self._read_all()
            finished = True
            reading.cancel_scope.cancel()
        if not finished:
            raise Unavailable("The server is shutting down")

    async def _cancel_on_closing(self, scope: anyio.CancelScope) -> None:
        await self._call.closing.wait()
        scope.cancel()

    async def _read_all(self) -> None:
        while True:
            await self._room.acquire()
            if (data := await self._call.read()) is None:
                return
            request: Message | BadRequest
            try:
                lane = self._lane_of(request := self._call.decode(data))
            except BadRequest as error:
                lane, request = "", error
            previous, answered = None, anyio.Event()
            if lane is not None:
                previous, self._last_answered[lane] = self._last_answered.get(lane), answered
            self._tasks.start_soon(self._serve_in_order, request, lane, previous, answered)

    async def _serve_in_order(
        self,
        request: Message | BadRequest,
        lane: str | None,
        previous: anyio.Event | None,
        answered: anyio.Event,
    ) -> None:
        if previous is not None:
            await previous.wait()
        await self._serve(request)
        answered.set()
        if lane is not None and self._last_answered[lane] is answered:
            del self._last_answered[lane]
        self._room.release()

    async def _serve(self, request: Message | BadRequest) -> None:
        current_record.set(record := self._call.new_record())  # Each request has a task of its own.
        request_id, status = record.id, ClientLeft.status
        try:
            if isinstance(request, BadRequest):
                raise request
            await self._answer(self._call, request, request_id)
            status = 200
        except Exception as raised:
            error = self._call.explain(raised, request_id)
            status = error.status
            with contextlib.suppress(ClientLeft):
                await self._call.send(self._refusal(None if request is raised else request, error))
        finally:
            self._call.count(status, record)
