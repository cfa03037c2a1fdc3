"""What happens to stored jobs with time: expiry, and recovery from a server's death or a model's removal."""

import logging
import math
from collections import Counter
from collections.abc import Mapping
from typing import TYPE_CHECKING, NamedTuple

from app.config.settings import Settings
from app.jobs.database import Database
from app.jobs.job import StoredJob, Target
from app.jobs.places import Targets
from app.jobs.runner import Runner
from workers import clock
from workers.errors import ServingError

if TYPE_CHECKING:
    from app.jobs.store import Store

log = logging.getLogger("relight.jobs")

TICK_S = 0.5
REMOVAL_GRACE_S = 10.0  # A script that unregisters a model and registers it again loses no job.


class _Findings(NamedTuple):
    beats: Mapping[str, int]
    recovered: list[StoredJob]
    lost: set[str]  # Of the jobs in hand, those that the store no longer has as running here.
    counts: Counter[tuple[str, str]]
    is_overfull: bool


class Upkeep:
    def __init__(self, settings: Settings, database: Database, targets: Targets, runner: Runner) -> None:
        self.counts: Counter[tuple[str, str]] = Counter()  # By queue and status, as of the last tick.
        self.is_overfull = False
        self._database = database
        self._targets = targets
        self._runner = runner
        # Ticks are counted, and not seconds, so that nobody is taken for dead because the database was away.
        self._patience = math.ceil(settings.job_takeover_after / TICK_S)
        self._beats: Mapping[str, int] = {}
        self._silent: dict[str, int] = {}  # For how many ticks each server's beat has stood still.
        self._last_seen: dict[str, float] = {}  # When each queue's model was last known to be registered.

    async def tick(self) -> None:
        """Raises ServingError if the store cannot be used."""
        removed, runner = self._removed_models(), self._runner
        async with runner.claiming:
            in_hand = set(runner.in_hand)
            found = await self._database.run(lambda store: self._tend(store, in_hand, removed))
            runner.abandon(found.lost)
            runner.offer_only({queue for queue, status in found.counts if status == "queued"})
        self._silent = {
            server: self._silent.get(server, 0) + 1 if beat == self._beats.get(server) else 0
            for server, beat in found.beats.items()
        }
        self._beats, self.counts, self.is_overfull = found.beats, found.counts, found.is_overfull
        for job in found.recovered:
            then = "will run again" if job.status == "queued" else "has failed"
            tags = {"model": job.queue, "request": job.request_id}
            log.warning("A job's server stopped while it was running, and the job %s", then, extra=tags)

    def note_registered(self, queue: str) -> None:
        self._last_seen[queue] = clock.now()

    def _removed_models(self) -> dict[str, ServingError]:
        """A model that is missing from the start may yet come, and so may one that another replica has."""
        now, removed = clock.now(), {}
        queues = {queue for queue, status in self.counts if status == "queued"}
        for queue in queues | self._last_seen.keys() if not self._database.is_shared else ():
            obstacle = self._targets.places(Target.of(queue)).obstacle
            if not (obstacle and obstacle.status == 404):
                self._last_seen[queue] = now
            elif now - self._last_seen.get(queue, now) > REMOVAL_GRACE_S:
                removed[queue] = obstacle
                if queue not in queues:
                    del self._last_seen[queue]
        return removed

    def _tend(self, store: "Store", in_hand: set[str], removed: Mapping[str, ServingError]) -> _Findings:
        """It runs in the database's thread, and changes nothing here."""
        ours, is_shared = self._runner.id, self._database.is_shared
        beats = dict(store.beat(ours) if is_shared or not self._beats else self._beats)
        for server in beats.keys() - {ours}:
            is_silent = beats[server] == self._beats.get(server) and self._silent[server] >= self._patience
            if is_silent or not is_shared:  # Whoever had the file before us has gone.
                store.forget(server)
                del beats[server]
        for queue, error in removed.items():
            store.fail_queued(queue, error)
        store.sweep()
        running = store.running()
        recovered = [store.recover(job) for job in running if job.runner not in beats]
        here = {job.id: job for job in running if job.runner == ours}
        for job_id in here.keys() - in_hand:  # The claim went through, and its answer was lost.
            store.release(here[job_id])
        return _Findings(beats, recovered, in_hand - here.keys(), +store.counts, store.is_overfull)
