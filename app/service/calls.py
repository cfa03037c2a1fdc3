"""Calls between models, the server's side. Each goes through the called model's queue, like any request."""

import contextlib
import marshal
import math
import socket
import time
from collections.abc import AsyncGenerator, Callable, Iterator
from dataclasses import dataclass, field

import anyio
from anyio.abc import UNIXSocketStream

from app.service.deadlocks import Wait, deadlocked
from app.service.predictions import Predictions, join
from app.tracing.records import RequestRecord, new_request_id
from workers import wire
from workers.errors import ClientLeft, ServingError, TimedOut, TooLarge
from workers.job import Job, online
from workers.logs import log
from workers.manager import PoolManager
from workers.messages import InSequence, Reply, Request
from workers.runners.load_lock import load_lock
from workers.scheduling.worker import State, Worker

MAX_CALL_DEPTH = 8  # The most models in one chain of calls.
CHECK_EVERY_S = 0.05  # While any call waits.
# With several processes, a wait counts only at this age. By then they have all heard of those that had ended.
SETTLED_AFTER_S = 0.3


class LoopDetected(ServingError):
    status = 508


@dataclass(eq=False)
class ModelCall:
    worker: Worker  # The caller.
    name: str
    version: str | None
    request: Request
    streamed: bool
    blocks_loop: bool  # An async handler has made it without `await`.
    jobs: list[Job] = field(default_factory=list)  # Those that it is made for.
    called: str = ""  # The label of the model, once that is found.
    since: float = 0.0  # When its present wait began, by `time.monotonic`, which all processes share.
    error: ServingError | None = None  # It is set to end that wait.


class Calls:
    def __init__(self, predictions: Predictions, manager: PoolManager, max_request_size: int) -> None:
        # With several processes: the waits in each of the others, and how to tell them ours.
        self.waits_elsewhere: dict[int, list[Wait]] = {}
        self.share_waits: Callable[[list[Wait]], None] | None = None
        self._predictions = predictions
        self._manager = manager
        self._max_request_size = max_request_size
        self._waiting: dict[ModelCall, anyio.CancelScope] = {}
        self._has_waits = anyio.Event()

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncGenerator[None, None]:
        """Take the workers' connections. They must have stopped before this ends."""
        connected, connections = anyio.create_memory_object_stream[tuple[socket.socket, Worker]](math.inf)

        def on_connection(sock: socket.socket, worker: Worker) -> None:
            """This is a plain callback of the loop's, and anyio starts a task only from inside another."""
            sock.close() if worker.stopped else connected.send_nowait((sock, worker))

        async def accept() -> None:
            async for sock, worker in connections:
                tasks.start_soon(self._serve, sock, worker)

        self._manager.on_connection = on_connection
        async with connected, connections, anyio.create_task_group() as tasks:
            tasks.start_soon(accept)
            try:
                yield
            finally:
                tasks.cancel_scope.cancel()

    async def _serve(self, sock: socket.socket, worker: Worker) -> None:
        """Answer one of a worker's processes until it hangs up, which cancels whatever it had asked."""
        running: dict[int, tuple[anyio.CancelScope, anyio.Semaphore]] = {}
        answered, answers = anyio.create_memory_object_stream[wire.Packed](math.inf)  # One for each call.

        async def relay(number: int, call: ModelCall) -> None:
            scope, read = running[number]
            with scope:
                try:
                    async with contextlib.aclosing(self.replies(call)) as replies:
                        async for reply in replies:
                            answered.send_nowait((wire.REPLY, number, wire.pack_result(reply)))
                            if reply.more:
                                await read.acquire()
                except ServingError as error:
                    answered.send_nowait((wire.ERROR, number, wire.pack_error(error)))
            del running[number]

        async def write() -> None:
            async for message in answers:
                await stream.send(wire.encode(message))

        try:
            stream, received = await UNIXSocketStream.from_socket(sock), bytearray()
            async with stream, answered, answers, anyio.create_task_group() as tasks:
                tasks.start_soon(write)
                async for data in stream:
                    received += data
                    for kind, number, *content in map(marshal.loads, wire.take_payloads(received)):
                        if kind == wire.JOB:
                            (name, version), request, *how = content
                            running[number] = anyio.CancelScope(), anyio.Semaphore(0)
                            call = ModelCall(worker, name, version, wire.unpack_request(request), *how)
                            tasks.start_soon(relay, number, call)
                        elif number in running:
                            scope, read = running[number]
                            scope.cancel() if kind == wire.CANCEL else read.release()
                tasks.cancel_scope.cancel()
        except* anyio.BrokenResourceError:  # The worker has died.
            pass
        except* Exception:  # The worker sees its connection close, and is rebuilt.
            log.exception("Its calls to other models have broken off", extra=worker.tags)

    async def replies(self, call: ModelCall) -> AsyncGenerator[Reply, None]:
        """The pieces of the answer, or all of it as one. Raises ServingError."""
        request, worker = call.request, call.worker
        if sum(len(each.data) for each in request.fields) > self._max_request_size:
            raise TooLarge(f"The body is larger than max_request_size ({self._max_request_size} bytes)")
        request.id = request.id or new_request_id()
        request.callers = (*request.callers, worker.spec.label)
        batches = [b for b in worker.in_flight.batches if any(job.request.id == request.id for job in b.jobs)]
        call.jobs = [job for batch in batches for job in batch.jobs]
        request.background = all(j.request.background for j in call.jobs) if batches else worker.in_background
        request.low_priority = any(job.low for job in call.jobs) and not online(call.jobs)
        request.deadline = max((job.request.deadline for job in call.jobs), default=math.inf)
        if batches and not call.streamed:  # Each piece of a stream may renew its caller's time.
            request.deadline = min(request.deadline, max(batch.deadline for batch in batches))
        headers = next((job.request.headers for job in call.jobs if job.request.id == request.id), [])
        trace = [header for header in headers if header[0] in (b"traceparent", b"tracestate")]
        with self._predictions.recording(RequestRecord("call", call.name, trace, request.id)):
            with self._wait(call):
                pool = (await self._predictions.find(call.name, call.version)).pool
                call.called = pool.spec.label
                _check_chain(request.callers, call.called)
                if pool.spec.sequence_batching:  # A call has no headers, so no other could continue it.
                    request.sequence = InSequence(end=True)
                job, reply = await self._predictions.submit(pool, request, call.version)
                if not call.streamed:
                    reply = await join(job, reply, pool.spec.max_response_size)
            try:
                yield reply
                while reply.more:
                    with self._wait(call):
                        reply = await job.next_reply()
                    yield reply
            finally:
                job.abandon()

    @contextlib.contextmanager
    def _wait(self, call: ModelCall) -> Iterator[None]:
        """Raises ServingError if the wait is pointless, now or when `watch` finds it so."""
        call.since, call.error = time.monotonic(), _why_pointless(call)
        if call.error is None:
            self._has_waits.set()
            try:
                with anyio.CancelScope() as self._waiting[call]:
                    yield
                    return
            finally:
                del self._waiting[call]
        assert call.error is not None
        raise call.error

    async def watch(self) -> None:
        """End the waits that are pointless, or that could never end by themselves."""
        while True:
            await self._has_waits.wait()
            await anyio.sleep(CHECK_EVERY_S)
            for call in self._waiting:
                self._end(call, _why_pointless(call))
            self._break_deadlocks()
            if not self._waiting:
                self._has_waits = anyio.Event()

    def _end(self, call: ModelCall, error: ServingError | None) -> None:
        if error and not call.error:
            call.error = error
            self._waiting[call].cancel()

    def _break_deadlocks(self) -> None:
        newest = time.monotonic() - (SETTLED_AFTER_S if self.share_waits else 0)
        calls = [call for call in self._waiting if call.since <= newest and not call.error]
        ours = {call: _as_wait(call) for call in calls if call.jobs or not call.worker.loaded}
        if self.share_waits:
            self.share_waits(list(ours.values()))
        waits = [*ours.values(), *(wait for each in self.waits_elsewhere.values() for wait in each)]
        called = {wait.called for wait in waits}
        pools = {pool.spec.label: pool for pool in self._manager.pools if pool.spec.label in called}

        # A load in a thread keeps the load lock while it waits, so what it calls must not wait for that.
        loads = {wait.request for call, wait in ours.items() if load_lock.holds(call.worker.runner)}
        for label in {wait.called for wait in waits if wait.request in loads} & pools.keys():
            load_lock.turn_away(worker.runner for worker in pools[label].workers)

        workers = {
            label: {each.id for each in pool.all_workers if each.state in (State.LOADING, State.READY)}
            for label, pool in pools.items()
        }
        if cycle := deadlocked(waits, workers):
            last = max(cycle)  # Every process picks the same, and the one that has it ends it.
            steps = ", ".join(sorted({f"{wait.caller} -> {wait.called}" for wait in cycle}))
            error = LoopDetected(f"The models wait for each other in a cycle of several requests: {steps}")
            for call, wait in ours.items():
                if wait in cycle and (wait.worker, wait.request) == (last.worker, last.request):
                    self._end(call, error)


def _as_wait(call: ModelCall) -> Wait:
    worker, mode = call.worker, call.worker.in_flight.mode
    overlaps = worker.loaded and mode.executor == "overlapping" and not call.blocks_loop
    holds = frozenset(job.request.id for job in (call.jobs if overlaps else worker.jobs))
    slots = mode.depth if overlaps else 1
    return Wait(call.since, worker.id, call.request.id, worker.spec.label, call.called, holds, slots)


def _why_pointless(call: ModelCall) -> ServingError | None:
    """A call needs no timer: its caller's jobs end at their deadline, and so does a load."""
    if not (call.worker.stopped or (call.jobs and all(job.done for job in call.jobs))):
        return None
    if any(isinstance(job.error, TimedOut) for job in call.jobs):
        return TimedOut("The calling model ran out of time first")
    return ServingError("Nobody waits for this answer any longer", status=ClientLeft.status)


def _check_chain(callers: tuple[str, ...], called: str) -> None:
    chain = " -> ".join((*callers, called))
    if called in callers:
        raise LoopDetected(f"The models call each other in a cycle: {chain}")
    if len(callers) >= MAX_CALL_DEPTH:
        raise LoopDetected(f"A chain of calls may hold at most {MAX_CALL_DEPTH} models: {chain}")
