"""What a client can ask about jobs, with no transport."""

import asyncio
import contextlib
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Annotated, get_args

import anyio
import anyio.to_thread
from pydantic import Field

from app.config.settings import Settings
from app.jobs.database import Database
from app.jobs.job import JobNotFound, Status, StoredJob, StoredReply, Submission, Target
from app.jobs.places import Targets
from app.jobs.runner import Perform, Runner
from app.jobs.upkeep import TICK_S, Upkeep
from app.jobs.webhooks import Webhooks
from app.metrics.store import Reading
from app.service.management import ReadArguments
from app.service.predictions import Predictions
from app.workflows.registry import Workflows
from workers import clock
from workers.description import Json
from workers.errors import ServingError, Unavailable

if TYPE_CHECKING:
    from app.jobs.store import Store

MAX_WAIT_S = 300
MAX_WAITERS = 10_000  # Past it, a client that would wait is answered at once.
MAX_PAGE_SIZE = 1000
SAVE_TIMEOUT_S = 2  # At shutdown, for each of the last writes.

_OFF = "This server takes no jobs, since max_jobs is 0; send the request without Prefer: respond-async"
_ID = re.compile(r"[0-9a-f]{32}")


class Wait(ReadArguments):
    wait: Annotated[float, Field(ge=0)] = 0


class Listing(ReadArguments):
    status: Status | None = None
    model: Annotated[str, Field(max_length=1000)] | None = None
    limit: Annotated[int, Field(ge=1, le=MAX_PAGE_SIZE)] = 100
    next_page_token: Annotated[int, Field(ge=0, lt=2**63)] | None = None


class Jobs:
    """`viewer` is the name of the caller's key, which is empty for none. Management, as None, sees all."""

    def __init__(self, settings: Settings, predictions: Predictions, workflows: Workflows) -> None:
        """Raises SettingsError."""
        self.refusal = "" if settings.max_jobs else _OFF
        self._settings = settings
        self._database = Database(settings, self._on_ended)
        self._targets = Targets(predictions.registry, workflows)
        self._runner = Runner(self._database, self._targets, predictions)
        self._upkeep = Upkeep(settings, self._database, self._targets, self._runner)
        self._webhooks = Webhooks(settings, self._database)
        self._waiters: dict[asyncio.Event, str] = {}  # Each with the id of its job.
        self._in_use = asyncio.Event()
        self._work = anyio.CancelScope()
        self._draining = False

    async def run(self, perform: Perform) -> None:
        """Run the stored jobs until `stop`. A server that has never had one does nothing here."""
        with self._work:
            if not self._has_store():
                await self._in_use.wait()
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(self._runner.run, perform)
                tasks.start_soon(self._webhooks.run)
                while True:
                    with contextlib.suppress(ServingError):  # The database has logged it.
                        await self._upkeep.tick()
                        await self._hear_from_replicas()
                    await anyio.sleep(TICK_S)

    def drain(self) -> None:
        self._draining = True
        self._runner.drain()
        for waiter in self._waiters:
            waiter.set()

    async def stop(self) -> None:
        """Call it after `drain`. It waits for the jobs that are running, which `shutdown_timeout` ends."""
        with clock.move_on_after(self._settings.shutdown_timeout + SAVE_TIMEOUT_S):
            await self._runner.wait_idle()
        self._work.cancel()
        if self._database.is_shared:
            with clock.move_on_after(SAVE_TIMEOUT_S), contextlib.suppress(ServingError):
                await self._database.run(lambda store: store.forget(self._runner.id))
        if self._in_use.is_set():
            await anyio.to_thread.run_sync(self._database.close, SAVE_TIMEOUT_S)

    def check(self, submission: Submission) -> None:
        """Raises ServingError for what can be refused before the job's model is known."""
        if self.refusal:
            raise ServingError(self.refusal, status=403)
        if submission.webhook is not None:
            self._webhooks.check(submission.webhook)

    async def submit(self, submission: Submission, target: Target) -> StoredJob:
        """It is on disk when this returns."""
        self._targets.check(target)
        self._in_use.set()
        job = await self._database.run(lambda store: store.add(submission, target))
        self._upkeep.note_registered(job.queue)
        self._runner.offer(job.queue)
        return job

    async def earlier(self, submission: Submission) -> StoredJob | None:
        """The job that an earlier try of this submission made."""
        if submission.idempotency and self._has_store():
            return await self._database.run(lambda store: store.earlier(submission))
        return None

    async def get(self, job_id: str, viewer: str | None, wait_s: float = 0) -> StoredJob:
        """It waits up to `wait_s` for the job to end."""
        self._check_id(job_id)
        with self._waiter(job_id) as ended:
            job = await self._database.run(lambda store: _visible(store, job_id, viewer))
            if job.ended is not None or not wait_s or self._draining or len(self._waiters) > MAX_WAITERS:
                return job
            with anyio.move_on_after(min(wait_s, MAX_WAIT_S)):
                await ended.wait()
        return await self._database.run(lambda store: _visible(store, job_id, viewer))

    async def result(self, job_id: str, viewer: str | None) -> tuple[StoredJob, StoredReply | None]:
        self._check_id(job_id)
        return await self._database.run(
            lambda store: (job := _visible(store, job_id, viewer), store.reply_of(job))
        )

    async def delete(self, job_id: str, viewer: str | None) -> tuple[StoredJob, bool]:
        """Cancel the job, or remove it if it has ended. The flag says whether it was removed."""

        def delete(store: "Store") -> tuple[StoredJob, bool]:
            if (job := _visible(store, job_id, viewer)).ended is None:
                return store.cancel(job), False
            store.remove(job)
            return job, True

        self._check_id(job_id)
        return await self._database.run(delete)

    async def list(self, asked: Listing, viewer: str | None) -> Json:
        """The newest come first."""
        if not self._has_store():
            return {"jobs": []}
        found = await self._database.run(
            lambda store: store.newest(
                asked.limit + 1,
                before=asked.next_page_token,
                owner=viewer,
                status=asked.status,
                name=asked.model,
            )
        )
        shown = found[: asked.limit]
        more = {"next_page_token": str(shown[-1].number)} if len(found) > len(shown) else {}
        return {"jobs": [self.document(job) for job in shown], **more}

    def document(self, job: StoredJob) -> Json:
        """A job that waits for more than its turn says what for."""
        if job.status != "queued":
            return job.document()
        obstacle = self._targets.places(Target.of(job.queue)).obstacle
        if self._upkeep.is_overfull:
            obstacle = Unavailable(
                "The stored replies fill max_job_storage; remove some jobs that have ended"
            )
        return job.document() | {"waiting_because": obstacle.message} if obstacle else job.document()

    def counts(self) -> dict[str, Counter[str]]:
        """By the name of a model or a workflow, and by status."""
        counts: dict[str, Counter[str]] = {}
        for (queue, status), count in self._upkeep.counts.items():
            counts.setdefault(Target.of(queue).name, Counter())[status] += count
        return counts

    def readings(self) -> Iterator[Reading]:
        for name, counts in self.counts().items():
            for status in get_args(Status):
                yield Reading("relight_jobs", (("model_name", name), ("status", status)), counts[status])

    def _has_store(self) -> bool:
        """Asking about jobs creates none."""
        if not self._in_use.is_set() and self._database.may_have_jobs:
            self._in_use.set()
        return self._in_use.is_set()

    def _check_id(self, job_id: str) -> None:
        if not (_ID.fullmatch(job_id) and self._has_store()):
            raise JobNotFound

    @contextlib.contextmanager
    def _waiter(self, job_id: str) -> Iterator[asyncio.Event]:
        self._waiters[ended := asyncio.Event()] = job_id
        try:
            yield ended
        finally:
            del self._waiters[ended]

    async def _hear_from_replicas(self) -> None:
        if self._database.is_shared and (ids := set(self._waiters.values())):
            self._on_ended(await self._database.run(lambda store: store.ended_among(ids)))

    def _on_ended(self, ids: Sequence[str]) -> None:
        ended = set(ids)
        self._runner.abandon(ended)
        self._webhooks.wake()
        for waiter, job_id in self._waiters.items():
            if job_id in ended:
                waiter.set()


def _visible(store: "Store", job_id: str, viewer: str | None) -> StoredJob:
    """A job that was made with no key is for whoever has its id."""
    if (job := store.get(job_id)) and (viewer is None or job.owner in ("", viewer)):
        return job
    raise JobNotFound
