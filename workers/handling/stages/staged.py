"""A handler whose batches overlap in three stages. They run, and are answered, in the order they came."""

from __future__ import annotations

import contextlib
import functools
import queue
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Any

from workers import logs
from workers.handling.async_handler import AsyncHandler
from workers.handling.exchange import Exchange
from workers.handling.repeats import REMEDY, may_repeat, runs_our_handler
from workers.handling.stages.plan import Plan, Unfit, make_plan
from workers.messages import Sample
from workers.outcome import ENDS_WORKER, Call, Fault, Outcome, Pace, Remedy

if TYPE_CHECKING:  # These bring numpy, so only a model that has helpers imports them.
    from workers.handling.stages.helper import Answer
    from workers.handling.stages.helpers import Helpers, Share
    from workers.handling.stages.stand_in import StandIn

HELPERS = "preprocess helpers"
GRACE_S = 1.0  # To find where a helper is stuck and say so, before the server ends the whole worker.
FIRST_ANSWER_S = 30.0  # How much later than the worker a helper may finish its first batch.

_Unencoded = tuple[list[Exchange], Any]  # A batch's requests, and what the handler returned.


class StagedHandler(AsyncHandler):
    """Unless its load starts helpers, it is just what it extends."""

    _plan: Plan
    _stand_in: StandIn | None = None
    _helpers: Helpers | None = None

    def load(self, threads: int) -> Outcome:
        outcome = super().load(threads)
        if outcome.fault is not None or outcome.pace is not None:
            return outcome
        try:
            if plan := make_plan(self.spec, self.entry.target, self._device, threads):
                if not (may_repeat(self.spec) or runs_our_handler(self.spec)):
                    raise Unfit(f"helpers are checked by preparing some requests twice. {REMEDY}")
                from workers.handling.stages.helpers import Helpers
                from workers.handling.stages.stand_in import StandIn

                self._helpers = Helpers(self, plan, pinned=self.optimizer.on_cuda)
                self._plan, self._stand_in = plan, StandIn(self.entry.target, plan, self._do_without_helpers)
                self.optimizer.use(HELPERS)
                outcome.about |= {"preprocessWorkers": plan.helpers}
                outcome.pace = Pace(self.spec.batch_size, plan.depth, GRACE_S, in_order=True)
        except (Unfit, OSError) as error:
            self.optimizer.drop(HELPERS, str(error))
        outcome.about |= self.optimizer.news()
        return outcome

    def serve(self, calls: Iterable[Call], threads: int) -> Outcome:
        if self._stand_in is None:
            return super().serve(calls, threads)
        # Beside a GPU, torch's idle threads would spin on the helpers' cores.
        self._threads.apply(threads if self._device == "cpu" else max(threads - self._plan.helpers, 1))
        taken: queue.SimpleQueue[tuple[Call, list[Share]] | None] = queue.SimpleQueue()

        def feed() -> None:
            for call in calls:
                taken.put((call, self._submit(call)))
            taken.put(None)

        threading.Thread(target=feed, name="feeder", daemon=True).start()
        # Leaving waits for the earlier answers, so a fault is the oldest unanswered batch's.
        with ThreadPoolExecutor(1, "encoder") as encoder:
            for call, shares in iter(taken.get, None):
                outcome, unencoded = self._run(call, shares, self._stand_in)
                for share in shares:  # Any that the handler turned out not to need.
                    share.answer.cancel()
                if outcome.fault is not None and outcome.fault.remedy in ENDS_WORKER:
                    return outcome
                encoder.submit(self._finish, call, outcome, unencoded)
        return Outcome()

    def _submit(self, call: Call) -> list[Share]:
        if (helpers := self._helpers) is None or call.requests[0].alone:
            return []
        # An envelope decides what the rows are, and needs the whole batch for that.
        return helpers.submit(
            call.requests, divisible=self._plan.by_row and not self.needs_envelopes(call.requests)
        )

    def _run(self, call: Call, shares: list[Share], stand_in: StandIn) -> tuple[Outcome, _Unencoded | None]:
        """The model's stage."""
        logs.current.tags["request"] = call.requests[0].id
        answers: Callable[[], Sequence[Answer]] | None = None
        if shares and self._helpers and not stand_in.trusted:
            answers = functools.cache(functools.partial(self._first_answers, self._helpers, shares))
        elif shares and self._helpers:
            if isinstance(found := self._helpers.collect(shares, self.spec.response_timeout_s), Fault):
                return Outcome(fault=found), None
            answers = found.copy
        if len(call.departed()) == len(call.requests):
            return Outcome(fault=Fault(Remedy.NONE, "Nobody waits for this batch any longer")), None
        exchanges = self.begin(self.context, call.requests, call)
        started, outcome, unencoded = time.perf_counter(), Outcome(), None
        samples: list[Sample] = []
        try:
            with stand_in.serving(answers, exchanges, samples) if answers else contextlib.nullcontext():
                results = self.call(call.requests, self.context)
            if answers and not (stand_in.called or self.needs_envelopes(call.requests)):
                self._do_without_helpers("the handler does not call preprocess")
            if self._plan.encodes_apart:
                unencoded = exchanges, results
            else:
                outcome = self.outcome(exchanges, results)
        except BaseException as error:
            outcome = Outcome(fault=self.fault(error))
        self.end(self.context, outcome, started)
        outcome.samples = [*samples, *outcome.samples]
        if outcome.about and self._helpers is None:
            outcome.about["preprocessWorkers"] = 0
        return outcome, unencoded

    def _first_answers(self, helpers: Helpers, shares: list[Share]) -> Sequence[Answer]:
        """The worker has its own result by now, so a helper that the fork has spoiled costs no request."""
        from workers.handling.stages.helper import Failed

        found = helpers.collect(shares, min(self.spec.response_timeout_s / 2, FIRST_ANSWER_S))
        if not isinstance(found, Fault):
            return found
        return [Failed(found.message, found.failure.summary if found.failure else "")]

    def _finish(self, call: Call, outcome: Outcome, unencoded: _Unencoded | None) -> None:
        if unencoded is not None:
            encoded = self.outcome(*unencoded)
            outcome.results, outcome.fault = encoded.results, encoded.fault
        call.finish(outcome)

    def _do_without_helpers(self, reason: str, detail: str = "") -> None:
        if self._helpers is not None:
            self._helpers.close()
            self._helpers = None
        self.optimizer.drop(HELPERS, reason)
        if detail:
            logs.log.warning("What went wrong with the helpers: %s", detail)
