"""Helpers prepare the next batches while the model runs one. Batches are answered in the order they came."""

import queue
import threading
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from workers import logs
from workers.handling.executors.inline import InlineExecutor, OpenCall
from workers.handling.executors.loaded import Loaded
from workers.handling.stages.helper import Prepared
from workers.handling.stages.helpers import Share
from workers.handling.stages.preparer import Preparer
from workers.optimize.optimizer import is_ours
from workers.outcome import ENDS_WORKER, Call, Fault, Outcome, Remedy


class StagedExecutor(InlineExecutor):
    def __init__(self, loaded: Loaded) -> None:
        super().__init__(loaded)
        self._preparer = Preparer(loaded)
        # A user's results may be overwritten by the next batch, so those are encoded before it starts.
        steps = (getattr(loaded.target, name, type(loaded.target)) for name in ("handle", "postprocess"))
        self._encodes_apart = all(map(is_ours, steps))

    def serve(self, calls: Iterable[Call]) -> Fault | None:
        taken: queue.SimpleQueue[tuple[Call, list[Share]] | None] = queue.SimpleQueue()

        def feed() -> None:
            for call in calls:
                taken.put((call, self._preparer.submit(call.requests)))
            taken.put(None)

        threading.Thread(target=feed, name="feeder", daemon=True).start()
        # Leaving waits for the earlier answers, so a fault is the oldest unanswered batch's.
        with ThreadPoolExecutor(1, "encoder") as encoder:
            for call, shares in iter(taken.get, None):
                logs.current.tags["request"] = call.requests[0].id
                outcome, unencoded = self._run_batch(call, shares)
                if outcome.fault is not None and outcome.fault.remedy in ENDS_WORKER:
                    return outcome.fault
                encoder.submit(self._finish, call, outcome, unencoded)
        return None

    def _run_batch(self, call: Call, shares: list[Share]) -> tuple[Outcome, list[Any]]:
        """Returns the outcome, and any results that have yet to be encoded into it."""
        loaded, answers, unencoded = self.loaded, self._preparer.collect(shares), []
        for answer in answers:
            if isinstance(answer, Fault) and answer.remedy in ENDS_WORKER:
                return Outcome(fault=answer), []
        if len(call.departed()) == len(call.requests):
            return Outcome(fault=Fault(Remedy.NONE, "Nobody waits for this batch any longer")), []
        opened = OpenCall(loaded, loaded.context, loaded.caller, call.requests, call)
        try:
            results = self._preparer.run(opened, answers)
            if self._encodes_apart and not isinstance(results, Fault):
                results, unencoded = [], results
            outcome = opened.encode(results)
        except BaseException as error:
            outcome = Outcome(fault=loaded.diagnose(error))
        self._preparer.review(call.requests, outcome)
        opened.close(outcome)
        recorded = (sample for each in answers if isinstance(each, Prepared) for sample in each.samples)
        outcome.samples = [*recorded, *outcome.samples]
        return outcome, unencoded

    def _finish(self, call: Call, outcome: Outcome, unencoded: list[Any]) -> None:
        outcome.results += map(self.loaded.entry.encode, unencoded)
        call.finish(outcome)
