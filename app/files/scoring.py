"""Keep a model busy with rows, and hand on their answers in order, with a bounded number in memory."""

import contextlib
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import anyio
from anyio import to_thread
from anyio.streams.memory import MemoryObjectReceiveStream, MemoryObjectSendStream

from app.files.errors import RunError, Stopped
from app.files.inputs.table import Row
from app.files.model import Answer, Busy, Model
from app.files.requests import Body, Requests
from workers import clock

WINDOW_BYTES = 128 * 2**20  # Of the requests and answers that wait. Past it, no more rows are read or sent.
CHUNK_ROWS, CHUNK_BYTES = 256, 4 * 2**20  # Read in one go, off the event loop.
DEFAULT_PATIENCE_S = 60.0
_FIRST_RETRY_S, _LAST_RETRY_S = 0.02, 1.0


@dataclass(slots=True)
class Scored:
    kept: dict[str, Any]
    body: Body | None
    size: int  # What it counts for in the window.
    answer: Answer


class Scorer:
    """`deliver` gets each row once, in order. A model that takes nothing for `patience_s` stops the run."""

    def __init__(
        self,
        model: Model,
        requests: Requests,
        deliver: Callable[[list[Scored]], None],
        patience_s: float = DEFAULT_PATIENCE_S,
    ) -> None:
        self._model, self._requests, self._deliver, self._patience_s = model, requests, deliver, patience_s
        self._read = self._delivered = self._request_bytes = self._answer_bytes = 0
        self._answered: dict[int, Scored] = {}
        self._last_answer = 0.0
        self._room = anyio.Event()
        self._active = 0  # Requests that the model has.
        self._quiet = anyio.Event()
        self._alone = anyio.Lock()

    @property
    def waiting(self) -> int:
        """How many rows have their answers, and wait for an earlier row's."""
        return len(self._answered)

    async def run(self, rows: Iterator[Row]) -> None:
        """Raises RunError."""
        send, receive = anyio.create_memory_object_stream[tuple[int, Scored]](math.inf)
        with sole_error(), send, receive:
            async with anyio.create_task_group() as tasks:
                for _ in range(self._model.in_flight):
                    tasks.start_soon(self._work, receive)
                await self._feed(rows, send)

    async def _feed(self, rows: Iterator[Row], send: MemoryObjectSendStream[tuple[int, Scored]]) -> None:
        most_rows = 4 * self._model.in_flight + CHUNK_ROWS
        while chunk := await to_thread.run_sync(self._read_chunk, rows):
            for each in chunk:
                send.send_nowait((self._read, each))
                self._read += 1
                self._request_bytes += each.size
            while self._read - self._delivered > most_rows or self._request_bytes > WINDOW_BYTES:
                await self._delivery()
        send.close()

    def _read_chunk(self, rows: Iterator[Row]) -> list[Scored]:
        chunk, size = [], 0
        for row in rows:
            kept = {}
            try:
                kept = self._requests.kept(row)
                body = self._requests.body(row)
                each = Scored(kept, body, body.size, Answer())
            except (ValueError, TypeError, RecursionError) as error:
                each = Scored(kept, None, 0, Answer(error=str(error), status=0))
            each.size += sum(len(value) for value in kept.values() if isinstance(value, str | bytes))
            chunk.append(each)
            if (size := size + each.size) >= CHUNK_BYTES or len(chunk) == CHUNK_ROWS:
                break
        return chunk

    async def _work(self, receive: MemoryObjectReceiveStream[tuple[int, Scored]]) -> None:
        async for index, row in receive:
            if row.body is not None:
                while self._answer_bytes > WINDOW_BYTES and index > self._delivered:
                    await self._delivery()
                row.answer, row.body = await self._answer(row.body), None
            self._answered[index] = row
            self._answer_bytes += len(row.answer.output)
            if index == self._delivered:
                self._deliver_ready()

    def _deliver_ready(self) -> None:
        ready = []
        while row := self._answered.pop(self._delivered, None):
            ready.append(row)
            self._delivered += 1
            self._request_bytes -= row.size
            self._answer_bytes -= len(row.answer.output)
        try:
            self._deliver(ready)
        except BaseException:
            self._delivered = -1  # Other tasks run until they are cancelled, and must not leave a gap.
            raise
        self._room.set()

    async def _delivery(self) -> None:
        if self._room.is_set():
            self._room = anyio.Event()
        await self._room.wait()

    async def _answer(self, body: Body) -> Answer:
        if self._alone.locked():
            async with self._alone:
                pass
        self._active += 1
        try:
            answer = await self._ask(body)
        finally:
            self._active -= 1
            if not self._active:
                self._quiet.set()
        if not (answer.shared and self._model.repeatable):
            return answer
        # A hang or a crash takes its neighbours with it. Only a second run, alone, shows whose it was.
        async with self._alone:
            while self._active:
                self._quiet = anyio.Event()
                await self._quiet.wait()
            return await self._ask(body)

    async def _ask(self, body: Body) -> Answer:
        delay_s, refused_at = _FIRST_RETRY_S, 0.0
        while True:
            try:
                answer = await self._model.predict(body)
            except Busy as busy:
                refused_at = refused_at or clock.now()
                if clock.now() - max(refused_at, self._last_answer) >= self._patience_s:
                    raise Stopped(f"The model took no row for {self._patience_s:g} s. {busy}") from None
                await anyio.sleep(delay_s)
                delay_s = min(2 * delay_s, _LAST_RETRY_S)
            else:
                self._last_answer = clock.now()
                return answer


@contextlib.contextmanager
def sole_error() -> Iterator[None]:
    """Take a RunError out of the task groups that it came through. Several tasks may meet the same cause."""
    try:
        yield
    except BaseExceptionGroup as group:
        error, others = group.split(RunError)
        if error is None or others is not None:
            raise
        found: BaseException = error
        while isinstance(found, BaseExceptionGroup):
            found = found.exceptions[0]
        raise found from found.__cause__
