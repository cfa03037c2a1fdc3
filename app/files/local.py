"""A model in a pool of our own. Of a server's state it shares only the caches of engines and packages."""

import contextlib
from collections.abc import AsyncIterator
from dataclasses import replace
from functools import partial
from typing import Any

from anyio import from_thread, to_thread

from app.config.settings import ModelSettings, Settings
from app.files import values
from app.files.digests import Excluded, model_digests
from app.files.errors import Refused, Stopped
from app.files.model import ONE_AT_A_TIME, Answer, Busy, Model
from app.files.requests import Body
from app.files.signature import Signature
from app.metrics.collector import Metrics
from app.registry.registry import Registry
from app.registry.resolve import resolve, with_requirements
from app.server import manager_options
from app.service.predictions import Predictions, checked, join, new_request_id
from app.sources.opener import Opener
from app.sources.scratch import Scratch
from workers.errors import ServingError, Unavailable
from workers.failures import LoadFailed
from workers.formats import codec
from workers.handling.modes import choose_mode
from workers.manager import PoolManager
from workers.messages import InSequence, Request
from workers.scheduling.queue import WINDOW_BATCHES
from workers.spec import ModelSpec

MAX_IN_FLIGHT = 4096
_SHARED_FATES = (500, 504)  # A death or a timeout. The pool itself splits a batch that raises.
_CHANGE_ANSWERS = ("version", "handler", "task", "optimize", "envelope", "exif_orientation", "decode_input")


class LocalModel(Model):
    """Usable inside `running()`."""

    def __init__(self, settings: Settings, declared: ModelSettings) -> None:
        super().__init__()
        if declared.isolation == "thread":
            raise Refused("isolation = thread does not go with a run, since a crashing row would end it")
        self._settings, self._declared = settings, declared
        metrics = Metrics(settings)
        # With no crash monitor: a run must not change where a server places the model.
        self._manager = PoolManager(manager_options(settings), metrics)
        self._predictions = Predictions(Registry(settings, self._manager), metrics)

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """An error that leaves the block comes out in an exception group."""
        with contextlib.closing(Scratch()) as scratch:
            self._opener = opener = Opener(
                settings=self._settings, scratch=scratch, checkpoint=from_thread.check_cancelled
            )
            try:
                try:
                    self._resolved = await to_thread.run_sync(resolve, self._declared, opener)
                except ServingError as error:
                    raise Refused(error.message) from None
                self.notes += self._resolved.warnings
                async with self._manager.running():
                    yield
            finally:
                opener.close(for_good=False)

    async def identify(self, excluded: Excluded) -> dict[str, Any]:
        spec = self._resolved.spec
        try:
            digests = await to_thread.run_sync(
                model_digests, spec, self._declared, excluded, from_thread.check_cancelled
            )
        except OSError as error:
            raise Refused(f"Cannot read the model's {error.filename}: {error.strerror}") from None
        settings = {f"its {name}": getattr(spec, name) for name in _CHANGE_ANSWERS}
        settings |= {"where it runs": "here", "its config": codec.compact(spec.yaml_config, str).decode()}
        return settings | {f"its file {name}": digest for name, digest in digests.items()}

    async def load(self) -> None:
        try:
            resolved = await to_thread.run_sync(with_requirements, self._resolved, self._opener)
            workers = max(resolved.worker_counts(self._manager.default_workers(resolved.spec))[0], 1)
            spec = _for_a_run(resolved.spec)
            self._pool = pool = await self._manager.add(
                spec, at_startup=True, before_load=partial(self._opener.restore, thorough=True)
            )
            pool.scale(workers, workers)
            await pool.wait_settled()
            description = await pool.described()
        except LoadFailed as error:
            raise Stopped(f"{error.message}\n{error.failure.traceback}".strip()) from error
        except ServingError as error:
            raise Refused(error.message) from None
        mode = choose_mode(spec, description)
        names = [each["name"] for each in description.tensors.get("inputs", ())]
        schema = None if spec.envelope else (description.input or {}).get(codec.JSON)
        self.signature = Signature.of(names, schema)
        # A call that fails in a worker that holds no other request has failed alone.
        self.repeatable = mode.repeatable and (mode.call_size > 1 or mode.depth > 1)
        batches = max(mode.depth, 1) + (WINDOW_BATCHES if mode.repeatable else 1)
        self.in_flight = min(workers * batches * mode.call_size, MAX_IN_FLIGHT)
        if not mode.repeatable:
            if mode.depth > 1 or mode.stateful:
                self.in_flight = 1  # Async calls overlap, and would die together.
            if not mode.stateful and (
                mode.depth > 1 or (resolved.spec.batch_size > 1 and description.batches)
            ):
                self.notes.append(ONE_AT_A_TIME)

    async def predict(self, body: Body) -> Answer:
        pool, job = self._pool, None
        headers = [(b"content-type", body.content_type.encode())]
        # The pool is ours alone. Low priority would only keep part of it free for clients that never come.
        request = Request(new_request_id(), [*body.fields, *body.query], headers)
        if pool.spec.sequence_batching:
            request.sequence = InSequence(end=True)
        try:
            job, first = await self._predictions.submit(pool, request)
            reply = checked(await join(job, first, pool.spec.max_response_size))
        except Unavailable as error:
            failure = pool.load_failure
            raise Busy(LoadFailed(pool.spec.label, failure).message if failure else error.message) from None
        except ServingError as error:
            # Whoever runs the model may see the whole cause, which a server keeps from its clients.
            cause = "; ".join(
                getattr(error, "__notes__", [error.message.removesuffix(f" (request {request.id})")])
            )
            shared = error.status in _SHARED_FATES or (job is not None and job.streaming)
            return Answer(error=cause or error.wire_type, status=error.status, shared=shared)
        finally:
            if job is not None:
                job.abandon()
        return Answer(*values.from_reply(reply.body, reply.content_type))


def _for_a_run(spec: ModelSpec) -> ModelSpec:
    """In a process that a row may crash, always awake, and with no limits that are meant for clients."""
    if not choose_mode(spec).repeatable:
        # A worker that holds one row loses only that one. Helpers would prepare others ahead of it.
        spec = replace(spec, batch_size=1, preprocess_workers=0)
    return replace(
        spec,
        isolation="process",
        queue_size=MAX_IN_FLIGHT,
        client_timeout_ms=0,
        refuse_when_busy=False,
        strict_batch_delay=False,
        lazy=False,
        idle_timeout_s=0,
        autoscale=False,
    )
