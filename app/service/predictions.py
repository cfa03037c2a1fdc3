"""The one way to a model, under every protocol: find it, submit a request, count it, and read the reply."""

import contextlib
import io
import json
import time
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from app.metrics.collector import Metrics
from app.registry.model import Model
from app.registry.registry import Registry
from app.service import traffic
from app.service.rollouts.watch import Rollouts
from app.tracing.records import RequestRecord, current_record
from app.tracing.records import new_request_id as new_request_id
from workers.description import Description
from workers.errors import ClientLeft, ServingError, TooLarge, Unavailable
from workers.job import Job
from workers.messages import Headers, Reply, Request
from workers.pools.pool import Pool

if TYPE_CHECKING:
    from app.tracing.spans import Tracer

MAX_QUOTED_BYTES = 2000  # Of the body that a handler sent with an error's status.


class Predictions:
    """`version` is the one that the client named, if any, since the metrics tell those requests apart."""

    def __init__(
        self,
        registry: Registry,
        metrics: Metrics,
        tracer: "Tracer | None" = None,
        without_keys: Callable[[Headers], Headers] = lambda headers: headers,
    ) -> None:
        self.registry = registry
        self.tracer = tracer
        self._metrics = metrics
        self.without_keys = without_keys
        self.rollouts = Rollouts(registry, metrics)
        self.shadows = traffic.Shadows(self.rollouts, metrics)

    def new_record(self, method: str, path: str, headers: Headers) -> RequestRecord:
        """For a client's request. The log and the traces quote some of its headers, but never a key."""
        record = RequestRecord(method, path, headers)
        if record.client_id or self.tracer:
            return RequestRecord(method, path, self.without_keys(headers), record.id)
        return record

    async def look_up(self, name: str, version: str | None = None) -> Model:
        """A model that start-up has yet to list is waited for."""
        try:
            return self.registry.get(name, version)
        except ServingError:
            await self.registry.wait_started()
            return self.registry.get(name, version)

    async def find(self, name: str, version: str | None = None) -> Model:
        """The model that is to answer the current request."""
        registry = self.registry
        model = registry.get(name, version) if registry.started else await self.look_up(name, version)
        if version is None and (split := registry.traffic.get(name)):
            if not registry.started:  # The default version may have no weight, and be listed first.
                await registry.wait_started()
                model = registry.get(name)
            model = traffic.choose(self.rollouts, model, split)
        if record := current_record.get():
            record.spec = model.spec
            if record.on_found:
                record.on_found(model.name, version)
        return model

    async def submit(self, pool: Pool, request: Request, version: str | None = None) -> tuple[Job, Reply]:
        """Wait for the reply, or its first piece. Cancelling the wait abandons the job, as `finish` does."""
        record = current_record.get() or RequestRecord("", "", [])  # A test or a check has none.
        request.low_priority |= record.low_priority
        # Each later part of a request is timed from its own start.
        started, job = time.monotonic() if record.submitted else record.arrived, None
        is_split = not version and pool.spec.name in self.registry.traffic
        if is_split or (pool.spec.sequence_batching and not version):
            pool = traffic.keep_sequence(self.registry, pool, request)
        record.spec, record.submitted = pool.spec, record.submitted + 1
        request.headers = self.without_keys(request.headers)
        if self.tracer and record.method:
            request = self.tracer.carry(record, request)
        try:
            record.job = job = pool.submit(request)
            if job.low:
                self._metrics.low_priority_accepted(pool.spec)
            if is_split:
                self.shadows.copy(pool, job)
            first = await job.next_reply()
            if first.more and not record.first_piece_s:
                record.first_piece_s = time.monotonic() - record.arrived
            return job, first
        finally:
            queue_s = job.queue_s if job and not isinstance(job.error, Unavailable) else None
            self._metrics.prediction_finished(pool.spec, version, time.monotonic() - started, queue_s)

    def finish(self, record: RequestRecord, status: int) -> None:
        """Count a request under the status that its client got, once the whole reply has gone."""
        if record.method == "GET" and not (record.submitted or record.span):  # It only asked about a model.
            return
        if record.job is not None:
            record.job.abandon()  # It may be a stream that was not read to its end.
            taken_s = time.monotonic() - record.arrived
            self._metrics.request_answered(record.spec, status, taken_s, record.first_piece_s)
        elif status >= 400:
            self._metrics.request_answered(record.spec, status)
        if self.registry.periods:
            self.rollouts.answered(record, status)
        if self.tracer:
            self.tracer.finish(record, status)
        record.job = None  # An idle connection keeps its last record, and should not keep that body.

    @contextlib.contextmanager
    def recording(self, record: RequestRecord) -> Iterator[None]:
        """For a request that one model, or a workflow, makes of another."""
        outer, status = current_record.get(), ClientLeft.status
        current_record.set(record)
        try:
            yield
            status = record.job.status if record.job else 200
        except ServingError as error:
            status = error.status
            raise
        finally:
            current_record.set(outer)
            self.finish(record, status)

    @contextlib.asynccontextmanager
    async def stream(
        self, pool: Pool, request: Request, version: str | None = None
    ) -> AsyncIterator[AsyncIterator[Reply]]:
        """Each piece of the reply. However the block ends, the job is not left running for nobody."""
        job, first = await self.submit(pool, request, version)
        try:
            async with contextlib.aclosing(_pieces(job, first)) as pieces:
                yield pieces
        finally:
            job.abandon()

    async def whole(self, pool: Pool, request: Request, version: str | None = None) -> Reply:
        return await join(*await self.submit(pool, request, version), pool.spec.max_response_size)


async def join(job: Job, first: Reply, limit: int) -> Reply:
    """The whole reply, with the pieces of a stream joined."""
    if not first.more:
        return first
    body = io.BytesIO()  # It gives up its bytes without a copy.
    async for piece in _pieces(job, first):
        body.write(piece.body)
        if body.tell() > limit:
            job.abandon()
            raise too_large_to_join(limit)
    return replace(first, body=body.getvalue(), headers=piece.headers, more=False)  # The last has them all.


def checked(reply: Reply) -> Reply:
    """For a caller that cannot pass on a handler's error status with its body. Raises ServingError."""
    if reply.status >= 400:
        said = reply.body[:MAX_QUOTED_BYTES].decode(errors="replace")
        error = ServingError(said, status=reply.status, headers=reply.headers)
        error.message = said or error.wire_type
        raise error
    return reply


def too_large_to_join(limit: int) -> TooLarge:
    return TooLarge(f"The reply is larger than max_response_size ({limit} bytes); stream it instead")


async def described(pool: Pool) -> Description:
    """`pool.described` for the current request, which waits among those of its own priority."""
    record = current_record.get()
    return await pool.described(low=record is not None and record.low_priority)


async def describe(pool: Pool) -> dict[str, Any]:
    """What the handler says of itself, or nothing. The question waits in the queue, uncounted."""
    job = pool.submit(Request(new_request_id(), [], operation="describe"))
    reply = await join(job, await job.next_reply(), pool.spec.max_response_size)
    with contextlib.suppress(ValueError, RecursionError):
        if isinstance(answer := json.loads(reply.body), dict):
            return answer
    return {}


async def _pieces(job: Job, piece: Reply) -> AsyncGenerator[Reply, None]:
    yield piece
    while piece.more:
        yield (piece := await job.next_reply())
