"""Calls between models, the server's side. Each goes through the called model's queue, like any request."""

import asyncio
import contextlib
import math
import pickle
import socket
from collections.abc import AsyncGenerator, Iterator
from dataclasses import dataclass, field

import anyio

from app.service.predictions import Predictions, join
from app.tracing.records import RequestRecord, new_request_id
from workers import clock
from workers.errors import ServingError, TimedOut, TooLarge
from workers.handling.native.calls import CANCEL, LENGTH, Query, framed
from workers.job import Job
from workers.logs import log
from workers.manager import PoolManager
from workers.messages import Headers, Reply
from workers.outcome import Fault, Remedy
from workers.pools.pool import Pool
from workers.scheduling.batch import Batch
from workers.scheduling.worker import Worker
from workers.spec import ModelSpec

MAX_CALL_DEPTH = 8  # The most models in one chain of calls.


class LoopDetected(ServingError):
    status = 508


@dataclass(eq=False)
class _Worker:
    spec: ModelSpec
    waits_for: list[Pool] = field(default_factory=list)


class Calls:
    def __init__(self, predictions: Predictions, manager: PoolManager, max_request_size: int) -> None:
        self._predictions = predictions
        self._manager = manager
        self._max_request_size = max_request_size
        self._workers: set[_Worker] = set()
        self._tasks: set[asyncio.Task[None]] = set()

    def accept(self, line: socket.socket, worker: Worker) -> None:
        """Take the server's end of a worker's line. The task ends when the worker does."""
        # This is a plain callback of the loop's, and anyio starts a task only from inside another.
        self._tasks.add(task := asyncio.create_task(self._serve(line, worker.spec), name="calls"))
        task.add_done_callback(self._tasks.discard)

    async def _serve(self, line: socket.socket, spec: ModelSpec) -> None:
        """Answer one worker until it closes its line, which cancels whatever it had asked."""
        reader, writer = await asyncio.open_unix_connection(sock=line)
        self._workers.add(worker := _Worker(spec))
        running: dict[int, tuple[anyio.CancelScope, asyncio.Semaphore]] = {}

        async def relay(key: int, query: Query) -> None:
            scope, wanted = running[key]
            with scope:
                try:
                    async with contextlib.aclosing(self.replies(worker, query)) as replies:
                        async for reply in replies:
                            writer.write(framed(key, reply))
                            if reply.more:
                                await wanted.acquire()
                except ServingError as error:
                    writer.write(framed(key, Fault(Remedy.NONE, error.message, status=error.status)))
            del running[key]

        try:
            async with anyio.create_task_group() as tasks:
                while received := await _receive(reader):
                    key, message = received
                    if isinstance(message, Query):
                        running[key] = anyio.CancelScope(), asyncio.Semaphore(0)
                        tasks.start_soon(relay, key, message)
                    elif key in running:
                        scope, wanted = running[key]
                        scope.cancel() if message == CANCEL else wanted.release()
                tasks.cancel_scope.cancel()
        except Exception:  # Closing the line fails this worker's calls.
            log.exception("Its calls to other models have broken off", extra={"model": spec.label})
        finally:
            self._workers.discard(worker)
            writer.close()

    async def replies(self, worker: _Worker, query: Query) -> AsyncGenerator[Reply, None]:
        """The pieces of the answer, or all of it as one. Raises ServingError."""
        request = query.request
        if sum(len(each.data) for each in request.fields) > self._max_request_size:
            raise TooLarge(f"The body is larger than max_request_size ({self._max_request_size} bytes)")
        request.id = request.id or new_request_id()
        request.callers = (*request.callers, worker.spec.label)
        if not query.streamed:  # A stream has no end in sight, since each piece renews its caller's time.
            request.deadline = min(request.deadline, self._deadline_of(worker.spec, request.id))
        trace = self._trace_of(worker.spec, request.id) if self._predictions.tracer else []
        with self._predictions.recording(RequestRecord("call", query.name, trace, request.id)):
            pool = (await self._predictions.find(query.name, query.version)).pool
            with self._waiting(worker, pool, request.callers), _until(request.deadline):
                job, reply = await self._predictions.submit(pool, request, query.version)
                if not query.streamed:
                    reply = await join(job, reply, pool.spec.max_response_size)
            try:
                yield reply
                while reply.more:
                    yield (reply := await job.next_reply())
            finally:
                job.abandon()

    def _deadline_of(self, spec: ModelSpec, request_id: str) -> float:
        """When the batch that holds this request runs out of time."""
        return max((batch.deadline for batch, _ in self._holding(spec, request_id)), default=math.inf)

    def _trace_of(self, spec: ModelSpec, request_id: str) -> Headers:
        """The headers that name the calling request's span."""
        headers = next((job.request.headers for _, job in self._holding(spec, request_id)), [])
        return [header for header in headers if header[0] in (b"traceparent", b"tracestate")]

    def _holding(self, spec: ModelSpec, request_id: str) -> Iterator[tuple[Batch, Job]]:
        pools = (pool for pool in self._manager.pools if pool.spec.label == spec.label)
        batches = (batch for pool in pools for worker in pool.workers for batch in worker.in_flight.batches)
        return ((batch, job) for batch in batches for job in batch.jobs if job.request.id == request_id)

    @contextlib.contextmanager
    def _waiting(self, worker: _Worker, pool: Pool, callers: tuple[str, ...]) -> Iterator[None]:
        """Raises LoopDetected for a wait that would never end."""
        chain = " -> ".join((*callers, pool.spec.label))
        if pool.spec.label in callers:
            raise LoopDetected(f"The models call each other in a cycle: {chain}")
        if len(callers) >= MAX_CALL_DEPTH:
            raise LoopDetected(f"A chain of calls may hold at most {MAX_CALL_DEPTH} models: {chain}")
        worker.waits_for.append(pool)
        try:
            if self._is_stuck(pool, ()):
                raise LoopDetected(f"The models wait for each other in a cycle of several requests: {chain}")
            yield
        finally:
            worker.waits_for.remove(pool)

    def _is_stuck(self, pool: Pool, path: tuple[Pool, ...]) -> bool:
        """Whether each of its workers waits on a cycle, as when one request goes A to B, another B to A."""
        if pool in path:
            return True
        blocked = [each for each in self._workers if each.waits_for and each.spec.label == pool.spec.label]
        if len(blocked) < max(len(pool.all_workers), 1) or any(
            each.in_flight.mode.depth for each in pool.workers
        ):
            return False
        return all(any(self._is_stuck(other, (*path, pool)) for other in each.waits_for) for each in blocked)


@contextlib.contextmanager
def _until(deadline: float) -> Iterator[None]:
    with clock.move_on_after(deadline - clock.now()) as scope:
        yield
    if scope.cancelled_caught:
        raise TimedOut("The calling model ran out of time first")


async def _receive(reader: asyncio.StreamReader) -> tuple[int, Query | str] | None:
    """None once the worker has gone."""
    try:
        (size,) = LENGTH.unpack(await reader.readexactly(LENGTH.size))
        received: tuple[int, Query | str] = pickle.loads(await reader.readexactly(size))
    except (asyncio.IncompleteReadError, OSError):
        return None
    return received
