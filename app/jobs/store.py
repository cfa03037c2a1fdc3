"""Every query and change of the stored jobs. A `Store` lasts for one transaction."""

import json
import secrets
import time
from collections import Counter
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

from sqlalchemy import Connection, Select, bindparam, select

from app.config.settings import Settings
from app.jobs.job import (
    MAX_ATTEMPTS,
    Interrupted,
    Status,
    StorageFull,
    StoredJob,
    StoredReply,
    StoredRequest,
    Submission,
    Target,
)
from app.jobs.places import Places
from app.jobs.tables import jobs, messages, runners, totals
from workers.errors import BadRequest, ServingError, TimedOut, TooLarge, Unavailable
from workers.messages import Headers

MAX_SWEPT = 1000  # In one transaction, so that a great many that expire together hold nothing up.
_QUEUED_AGAIN = {"status": "queued", "runner": None, "started": None, "version": None}

# These run for every job, and building a statement costs more than running it.
_ADD, _ADD_MESSAGE = jobs.insert().returning(jobs.c.number), messages.insert()
_BY_ID = jobs.select().where(jobs.c.id == bindparam("id"))
_BY_IDEMPOTENCY = jobs.select().where(jobs.c.idempotency == bindparam("key"))
_CHANGE = jobs.update().where(jobs.c.number == bindparam("which"))
_MESSAGE = select(messages.c.head, messages.c.body).where(messages.c.number == bindparam("which"))
_CHANGE_MESSAGE = messages.update().where(messages.c.number == bindparam("which"))
_DROP_MESSAGE = messages.delete().where(messages.c.number == bindparam("which"))
_NEXT = (
    jobs.select()
    .where(
        jobs.c.status == "queued", jobs.c.queue == bindparam("queue"), jobs.c.attempts < bindparam("below")
    )
    .order_by(jobs.c.number)
    .limit(bindparam("count"))
)
_TOTALS, _RUNNERS = totals.select(), runners.select()
_THIS_TOTAL = totals.c.queue == bindparam("of_queue"), totals.c.status == bindparam("of_status")
_CHANGE_TOTAL, _DROP_TOTAL = totals.update().where(*_THIS_TOTAL), totals.delete().where(*_THIS_TOTAL)


class Store:
    """A method that raises ServingError has changed nothing. Call `save_totals` before the commit."""

    def __init__(self, connection: Connection, settings: Settings, room: Callable[[], float]) -> None:
        self.ended: list[str] = []  # The ids of the jobs that this transaction has ended.
        self._execute = connection.execute
        self._settings = settings
        self._measure_room = room
        found = self._execute(_TOTALS).all()
        self._saved = {(row.queue, row.status): (row.jobs, row.size) for row in found}
        self.counts = Counter({key: count for key, (count, _) in self._saved.items()})  # By queue and status.
        self._sizes = Counter({key: size for key, (_, size) in self._saved.items()})

    # What clients ask.

    def add(self, submission: Submission, target: Target) -> StoredJob:
        """The new job, or the one that an earlier try of this submission made."""
        if earlier := self.earlier(submission):
            return earlier
        request = submission.request
        fields = {"method": request.method, "path": request.path, "query": request.query.decode("latin-1")}
        head = json.dumps(fields | {"headers": _as_text(request.headers)})
        self._take_room(size := len(head) + len(request.body))
        job = StoredJob(
            id=secrets.token_hex(16),
            owner=submission.owner,
            queue=target.queue,
            request_id=request.id,
            size=size,
            created=time.time(),
            idempotency=submission.idempotency,
            fingerprint=submission.fingerprint,
            webhook=submission.webhook,
        )
        row = {name: value for name, value in vars(job).items() if name != "number"}
        number = self._execute(_ADD, row).scalar_one()
        self._execute(_ADD_MESSAGE, {"number": number, "head": head, "body": request.body})
        self._count(job, +1)
        return job

    def earlier(self, submission: Submission) -> StoredJob | None:
        if not submission.idempotency:
            return None
        for job in self._select(_BY_IDEMPOTENCY, key=submission.idempotency):
            if job.fingerprint != submission.fingerprint:
                raise BadRequest("This Idempotency-Key was used for a different request", status=422)
            return job
        return None

    def get(self, job_id: str) -> StoredJob | None:
        return next(iter(self._select(_BY_ID, id=job_id)), None)

    def reply_of(self, job: StoredJob) -> StoredReply | None:
        """It has none if it never ran to an end."""
        if job.ended is None or not (row := self._execute(_MESSAGE, {"which": job.number}).first()):
            return None
        head = json.loads(row.head)
        return StoredReply(**head | {"headers": _as_bytes(head["headers"]), "body": row.body})

    def newest(
        self, count: int, *, before: int | None, owner: str | None, status: Status | None, name: str | None
    ) -> list[StoredJob]:
        """Each of the keywords that is not None narrows the list."""
        query = jobs.select().order_by(jobs.c.number.desc()).limit(count)
        if before is not None:
            query = query.where(jobs.c.number < before)
        if owner is not None:
            query = query.where(jobs.c.owner == owner)
        if status is None and name is None:
            return self._select(query)
        # The index has each queue and status in order. One query for several of them would sort them all.
        found = [
            job
            for queue, each in self.counts
            if status in (None, each) and name in (None, Target.of(queue).name)
            for job in self._select(query.where(jobs.c.queue == queue, jobs.c.status == each))
        ]
        return sorted(found, key=lambda job: -job.number)[:count]

    def ended_among(self, ids: Collection[str]) -> list[str]:
        unended = select(jobs.c.id).where(jobs.c.id.in_(ids), jobs.c.ended.is_(None))
        return list(set(ids).difference(self._execute(unended).scalars()))

    def cancel(self, job: StoredJob) -> StoredJob:
        return self._end(job, "cancelled")

    def remove(self, *ended: StoredJob) -> None:
        for table in jobs, messages:
            self._execute(table.delete().where(table.c.number.in_([job.number for job in ended])))
        for job in ended:
            self._count(job, -1)

    # Running them.

    @property
    def is_overfull(self) -> bool:
        """Replies may be larger than their requests. No job starts until some of them have gone."""
        return self._sizes.total() > self._settings.max_job_storage

    def claim(
        self, runner: str, queue: str, count: int, places: Places, *, last_attempt: bool
    ) -> list[tuple[StoredJob, StoredRequest]]:
        """Start the oldest jobs. With `last_attempt`, one of them may be on its last."""
        if not self.counts[queue, "queued"] or self.is_overfull or runner not in self._beats:
            return []
        claimed = []
        for job in self._select(_NEXT, queue=queue, count=count, below=MAX_ATTEMPTS - (not last_attempt)):
            if job.attempts + 1 == MAX_ATTEMPTS:
                if not last_attempt:
                    continue
                last_attempt = False
            row = self._execute(_MESSAGE, {"which": job.number}).one()
            head = json.loads(row.head)
            query, headers = head["query"].encode("latin-1"), _as_bytes(head["headers"])
            request = StoredRequest(job.request_id, head["method"], head["path"], query, headers, row.body)
            start = {"status": "running", "started": time.time(), "attempts": job.attempts + 1}
            where = {"runner": runner, "version": places.version, "repeatable": places.repeatable}
            claimed.append((self._change(job, **start, **where), request))
        return claimed

    def finish(
        self, claimed: StoredJob, reply: StoredReply | None, error: ServingError | None, version: str | None
    ) -> None:
        """Nothing happens if the job has been cancelled or taken over since it was claimed."""
        if job := self._still(claimed):
            self._end(job, "failed" if error else "succeeded", error, reply, version)

    def release(self, claimed: StoredJob) -> None:
        """Put a job back in its place. The attempt does not count."""
        if job := self._still(claimed):
            self._change(job, **_QUEUED_AGAIN, attempts=job.attempts - 1)

    def running(self) -> list[StoredJob]:
        return self._select(jobs.select().where(jobs.c.status == "running"))

    def recover(self, claimed: StoredJob) -> StoredJob:
        """For a job whose server or worker has died."""
        if not (job := self._still(claimed)):
            return claimed
        if not job.repeatable:
            return self._end(job, "failed", Interrupted.because("its server stopped while it was running"))
        if job.attempts >= MAX_ATTEMPTS:
            why = f"The job was interrupted {job.attempts} times, and may be what ends its server"
            return self._end(job, "failed", Interrupted(f"{why}, so it is not run again"))
        return self._change(job, **_QUEUED_AGAIN)

    def fail_queued(self, queue: str, error: ServingError) -> None:
        for job in self._select(_NEXT, queue=queue, count=MAX_SWEPT, below=MAX_ATTEMPTS):
            self._end(job, "failed", error)

    def sweep(self) -> None:
        """Apply the two limits on age."""
        now, limit_s = time.time(), self._settings.job_timeout
        some = jobs.select().limit(MAX_SWEPT)
        if old := self._select(some.where(jobs.c.ended < now - self._settings.job_retention)):
            self.remove(*old)
        for job in self._select(some.where(jobs.c.ended.is_(None), jobs.c.created < now - limit_s)):
            late = TimedOut(f"The job was still {job.status} after job_timeout ({limit_s:g} s)")
            self._end(job, "failed", late)

    # The servers that run them.

    @cached_property
    def _beats(self) -> dict[str, int]:
        return {row.id: row.beat for row in self._execute(_RUNNERS)}

    def beat(self, runner: str) -> Mapping[str, int]:
        """Show that this server is alive, and return every server's count."""
        beat = self._beats.get(runner, 0) + 1
        change = runners.update().where(runners.c.id == runner) if runner in self._beats else runners.insert()
        self._execute(change, {"id": runner, "beat": beat})
        self._beats[runner] = beat
        return self._beats.copy()

    def forget(self, runner: str) -> None:
        self._execute(runners.delete().where(runners.c.id == runner))
        self._beats.pop(runner, None)

    # Their webhooks.

    def take_due_webhooks(self, count: int, retry_after_s: float) -> list[StoredJob]:
        """Each is due again after `retry_after_s`, unless `note_webhook` is called by then."""
        now = time.time()
        due = jobs.select().where(jobs.c.webhook_due <= now).order_by(jobs.c.webhook_due).limit(count)
        return [
            self._change(job, webhook_due=now + retry_after_s, webhook_attempts=job.webhook_attempts + 1)
            for job in self._select(due)
        ]

    def note_webhook(self, job_id: str, error: str | None, due: float | None) -> None:
        if job := self.get(job_id):
            self._change(job, webhook_error=error, webhook_due=due)

    # The totals.

    def save_totals(self) -> None:
        for (queue, status), count in self.counts.items():
            which, total = {"of_queue": queue, "of_status": status}, (count, self._sizes[queue, status])
            if total == self._saved.get((queue, status), (0, 0)):
                continue
            if not count:
                self._execute(_DROP_TOTAL, which)
            elif (queue, status) in self._saved:
                self._execute(_CHANGE_TOTAL, which | {"jobs": count, "size": total[1]})
            else:
                self._execute(
                    totals.insert(), {"queue": queue, "status": status, "jobs": count, "size": total[1]}
                )

    @cached_property
    def _most_bytes_on_disk(self) -> float:
        return self._sizes.total() + self._measure_room()

    def _take_room(self, size: int) -> None:
        most_jobs, most_bytes = self._settings.max_jobs, self._settings.max_job_storage
        remedy = "remove some that have ended, or wait for them to expire"
        if size > most_bytes:
            raise TooLarge(f"The request is larger than max_job_storage ({most_bytes} bytes)")
        if self.counts.total() >= most_jobs:
            raise Unavailable(f"The store holds max_jobs ({most_jobs}) jobs; {remedy}")
        if self._sizes.total() + size > most_bytes:
            raise Unavailable(f"The jobs would take more than max_job_storage ({most_bytes} bytes); {remedy}")
        if self._sizes.total() + size > self._most_bytes_on_disk:
            raise StorageFull("The disk that holds the jobs is too full to take another")

    def _count(self, job: StoredJob, sign: int) -> None:
        self.counts[job.queue, job.status] += sign
        self._sizes[job.queue, job.status] += sign * job.size

    def _select(self, query: Select[Any], **parameters: Any) -> list[StoredJob]:
        return [StoredJob(**row) for row in self._execute(query, parameters).mappings()]

    def _still(self, claimed: StoredJob) -> StoredJob | None:
        job = self.get(claimed.id)
        return job if job and (job.runner, job.started) == (claimed.runner, claimed.started) else None

    def _change(self, job: StoredJob, **changes: Any) -> StoredJob:
        self._execute(_CHANGE, {"which": job.number, **changes})
        self._count(job, -1)
        self._count(changed := replace(job, **changes), +1)
        return changed

    def _end(
        self,
        job: StoredJob,
        status: Status,
        error: ServingError | None = None,
        reply: StoredReply | None = None,
        version: str | None = None,
    ) -> StoredJob:
        """Its request is dropped, since it may hold a client's own credentials."""
        size, now = 0, time.time()
        if reply:
            fields = {"status": reply.status, "pieces": reply.pieces, "complete": reply.complete}
            head = json.dumps(fields | {"headers": _as_text(reply.headers)})
            self._execute(_CHANGE_MESSAGE, {"which": job.number, "head": head, "body": reply.body})
            size = len(head) + len(reply.body)
        else:
            self._execute(_DROP_MESSAGE, {"which": job.number})
        self.ended.append(job.id)
        ending = {"error": error and error.document(), "webhook_due": now if job.webhook else None}
        version = version or job.version
        return self._change(job, status=status, ended=now, runner=None, version=version, size=size, **ending)


def _as_text(headers: Headers) -> list[list[str]]:
    return [[part.decode("latin-1") for part in header] for header in headers]


def _as_bytes(headers: list[list[str]]) -> Headers:
    return [(name.encode("latin-1"), value.encode("latin-1")) for name, value in headers]
