"""Continuous batching: the handler is called once for each step, and requests join and leave in between."""

from collections.abc import Sequence
from dataclasses import replace

from workers.job import Job
from workers.messages import Reply
from workers.outcome import Outcome
from workers.scheduling.in_flight import Batch, InFlightBatches


class Steps(InFlightBatches):
    """Each batch is one step."""

    _going_on: Sequence[Job] = ()

    def finish(self, batch: Batch, outcome: Outcome) -> None:
        self._going_on = [
            job
            for job, result in zip(batch.jobs, outcome.results, strict=False)
            if isinstance(result, Reply) and result.more and self._wait_for_client(job, result)
        ]
        super().finish(batch, outcome)

    def _next_jobs(self) -> list[Job]:
        live = [job for job in self._going_on if not job.done]
        if not live:
            return super()._next_jobs()
        room = self.mode.call_size - len(live)
        if room == 0 or self._worker.should_stop() or live[0].request.alone:
            return live
        return live + self._queue.take_now(room, self._worker)

    def _hold(self, jobs: list[Job], allowed_s: float) -> Batch | None:
        if batch := super()._hold(jobs, allowed_s):
            # As in TorchServe, a request's payload is there on its first step only.
            batch.requests = [replace(j.request, fields=[]) if j.streaming else j.request for j in jobs]
        return batch
