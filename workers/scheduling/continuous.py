"""Continuous batching: the handler is called once for each step, and requests join and leave in between."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from workers.handling.exchange import Exchange
from workers.handling.handler import Handler
from workers.job import Job
from workers.messages import Reply
from workers.runners.base import Fault, Outcome
from workers.scheduling.batch import SHARED_PATIENCE_S, Batch, Call, wait_for_client
from workers.scheduling.worker import Worker


def serve_steps(worker: Worker) -> Fault | None:
    live: list[Job] = []
    while jobs := live + _joiners(worker, live):
        step = Step(jobs, worker.spec, worker.inbox)
        if fault := worker.run(step):
            return fault
        live = [job for job in step.going_on if not job.done]
    return None


def _joiners(worker: Worker, live: list[Job]) -> list[Job]:
    if not live:
        return worker.take()
    room = worker.spec.batch_size - len(live)
    if room == 0 or worker.should_stop() or live[0].request.alone:
        return []
    return worker.owner.queue.take_now(room, worker)


class Step(Batch):
    going_on: tuple[Job, ...] = ()

    def run(self, call: Call) -> Iterator[tuple[list[Job], Outcome]]:
        self._running = jobs = [job for job in self.jobs if not job.done]
        if not jobs:
            return
        # As in TorchServe, a request's payload is there on its first step only.
        outcome = call([replace(j.request, fields=[]) if j.streaming else j.request for j in jobs], self)
        self.deadline = math.inf  # Time spent waiting for a client is not the handler's.
        patience_s = SHARED_PATIENCE_S if len(jobs) > 1 else self._spec.response_timeout_s
        self.going_on = tuple(
            job
            for job, result in zip(jobs, outcome.results, strict=False)
            if isinstance(result, Reply)
            and result.more
            and wait_for_client(job, result, patience_s, self._inbox)
        )
        yield jobs, outcome


class ContinuousHandler(Handler):
    """Asks the handler's `stopping_criteria` whether each output is its request's last."""

    def outcome(self, exchanges: list[Exchange], results: Any) -> Outcome:
        outcome = super().outcome(exchanges, results)
        criteria = self.context.stopping_criteria
        if outcome.fault is not None or not criteria:
            return outcome
        if len(criteria) < len(results):
            raise ValueError(f"context.stopping_criteria has {len(criteria)} items for {len(results)} rows")
        for reply, output, should_stop in zip(outcome.results, results, criteria, strict=False):
            if isinstance(reply, Reply):
                verdict = should_stop(output)
                reply.more = verdict is not None and not verdict
        return outcome
