"""Helpers prepare the next batches while the model runs one. Batches are answered in the order they came.

No request is prepared twice unless the handler allows that. So the worker prepares its first batch itself and
watches, and only a stage that was safe there goes to the helpers. Both sides go on watching.
"""

import enum
import itertools
import queue
import threading
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

from ts._optimize.optimizer import is_ours
from workers import logs
from workers.errors import InvalidModel
from workers.failures import Failure
from workers.handling.diagnosis import HANDLER_FAILED, Diagnosed
from workers.handling.modes import conflict
from workers.handling.repeats import REMEDY, may_repeat
from workers.handling.stages.helper import Answer, Prepared
from workers.handling.stages.helpers import Helpers, Share
from workers.handling.stages.stage import Prepare, Stage, Unfit
from workers.handling.stages.transfer import Parted
from workers.messages import Reply, Request
from workers.outcome import ENDS_WORKER, Call, Fault, Outcome, Remedy

if TYPE_CHECKING:
    from workers.handling.handler import Handler, OpenCall

HELPERS = "preprocess helpers"
FIRST_ANSWER_S = 30.0  # After this the worker prepares a batch itself, if helpers have never answered one.
MAX_FIRST_FAILURES = 3  # If helpers fail this many batches before any succeeds, the fork is to blame.


class Trust(enum.Enum):
    WATCHING = enum.auto()  # The worker prepares each batch, until one succeeds.
    UNPROVEN = enum.auto()  # The helpers get the batches, and have yet to succeed with one.
    PROVEN = enum.auto()
    DROPPED = enum.auto()  # The worker prepares every later batch.


class StagedExecutor:
    def __init__(self, handler: "Handler") -> None:
        self._handler = handler
        self._preparer = _Preparer(handler)
        # A user's results may be overwritten by the next batch, so those are encoded before it starts.
        steps = (getattr(handler.target, name, type(handler.target)) for name in ("handle", "postprocess"))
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
        handler, answers, unencoded = self._handler, self._preparer.collect(shares), []
        for answer in answers:
            if isinstance(answer, Fault) and answer.remedy in ENDS_WORKER:
                return Outcome(fault=answer), []
        if len(call.departed()) == len(call.requests):
            return Outcome(fault=Fault(Remedy.NONE, "Nobody waits for this batch any longer")), []
        opened = handler.open(call.requests, call)
        try:
            results = self._preparer.run(opened, answers)
            if self._encodes_apart and not isinstance(results, Fault):
                results, unencoded = [], results
            outcome = opened.encode(results)
        except BaseException as error:
            outcome = Outcome(fault=handler.diagnose(error))
        self._preparer.review(call.requests, outcome)
        opened.close(outcome)
        recorded = (sample for each in answers if isinstance(each, Prepared) for sample in each.samples)
        outcome.samples = [*recorded, *outcome.samples]
        return outcome, unencoded

    def _finish(self, call: Call, outcome: Outcome, unencoded: list[Any]) -> None:
        outcome.results += map(self._handler.entry.encode, unencoded)
        call.finish(outcome)


class _Preparer:
    """Decides where each batch is prepared. `submit` runs in the feeder's thread, the rest in the model's."""

    def __init__(self, handler: "Handler") -> None:
        """Raises InvalidModel or OSError if helpers were asked for and cannot be had."""
        self._stage = stage = Stage(handler)
        self._handler = handler
        self._may_repeat = may_repeat(handler.spec)
        self._lock = threading.Lock()  # So that nothing is submitted to helpers that have been closed.
        self._trust = Trust.WATCHING
        self._first_failures = 0
        # Where the stage leaves each tensor in the worker. None until it has succeeded there.
        self._devices: list[Any] | None = None
        try:
            if name := stage.state.unshareable():
                other = f"the iterator or file {name} in {stage.name}"
                raise conflict(handler.spec, "preprocessWorkers", other, "each helper would use a copy of it")
            self._helpers = Helpers(handler, stage, handler.description.preprocess_workers or 0)
            handler.optimizer.use(HELPERS)
        except (InvalidModel, OSError) as error:
            if handler.spec.preprocess_workers:
                raise
            self._note_dropped(Unfit(str(error)))

    def submit(self, requests: list[Request]) -> list[Share]:
        """Nothing, if the worker is to prepare this batch."""
        divisible = self._handler.description.splits_batches and not self._in_envelopes(requests)
        with self._lock:
            if self._trust in (Trust.WATCHING, Trust.DROPPED) or requests[0].alone:
                return []
            return self._helpers.submit(requests, divisible=divisible)

    def collect(self, shares: list[Share]) -> list[Answer]:
        timeout_s = self._handler.spec.response_timeout_s
        if self._may_repeat and self._trust is Trust.UNPROVEN:  # Leave the worker time to prepare it.
            timeout_s = min(timeout_s / 2, FIRST_ANSWER_S)
        return self._helpers.collect(shares, timeout_s) if shares else []

    def run(self, call: "OpenCall", answers: list[Answer]) -> Any:
        is_stale = self._trust is Trust.DROPPED and self._may_repeat
        if answers and None not in answers and not is_stale:
            return self._stage.run(call, partial(self._from_helpers, answers))
        return self._stage.run(call, self._in_the_worker)

    def review(self, requests: list[Request], outcome: Outcome) -> None:
        """Call it after each batch, to settle where later ones are prepared."""
        answered = any(isinstance(result, Reply) for result in outcome.results)
        if answered and not (self._stage.reached or self._in_envelopes(requests) or requests[0].alone):
            self._drop(Unfit(f"the handler does not call {self._stage.name}"))
        if self._trust is not Trust.DROPPED and (name := self._stage.state.changed_since_fork()):
            self._drop(Unfit(f"the handler writes to {name}, which {self._stage.name} would not see"))
        if self._trust is Trust.WATCHING and self._devices is not None:
            self._trust = Trust.UNPROVEN

    def _in_envelopes(self, requests: list[Request]) -> bool:
        """Around TorchServe's form an envelope decides what the rows are, and needs the whole batch."""
        named = self._handler.spec.envelope or any(request.envelope for request in requests)
        return bool(named) and not self._stage.native

    def _in_the_worker(self, prepare: Prepare) -> Any:
        if self._trust is not Trust.WATCHING:
            return prepare()
        value, parted = self._stage.watch(prepare)
        if isinstance(parted, Unfit):
            self._drop(parted)
        elif not self._faults_in(value):
            self._devices = [None if getattr(each, "is_cpu", True) else each.device for each in parted.arrays]
        return value

    def _from_helpers(self, answers: list[Answer], prepare: Prepare) -> Any:
        trouble = next((each for each in answers if isinstance(each, Unfit | Fault)), None)
        value = trouble or self._joined([each for each in answers if isinstance(each, Prepared)])
        if isinstance(value, Unfit):
            self._drop(value)
            value = prepare() if self._may_repeat else _not_run_again(value)
        elif failure := next((each.failure for each in self._faults_in(value) if each.failure), None):
            unproven = self._trust is Trust.UNPROVEN
            self._first_failures += unproven
            # A crash or a hang is not risked in the worker once the helpers have shown that they work.
            if self._may_repeat and (failure.kind == "handler" or unproven):
                value = prepare()  # If this fails too, the input is to blame.
                spoilt = not self._faults_in(value)
            else:
                spoilt = unproven and self._first_failures >= MAX_FIRST_FAILURES
            if spoilt:
                what = f"a helper raised {failure.type}" if failure.kind == "handler" else failure.message
                self._drop(Unfit(what, failure.summary))
        elif self._trust is Trust.UNPROVEN and not self._faults_in(value):
            self._trust = Trust.PROVEN
        if isinstance(value, Fault):
            raise Diagnosed(value)
        return value

    def _faults_in(self, value: Any) -> list[Fault]:
        """A native handler's stage does not raise. It leaves a fault in place of each item that failed."""
        items = value if self._stage.native and isinstance(value, list) else [value]
        return [item for item in items if isinstance(item, Fault)]

    def _joined(self, answers: list[Prepared]) -> Any:
        """The stage's result, or Unfit. The worker's context gets the statuses and headers that it set."""
        try:
            values = [Parted(each.rest, self._placed(each.arrays)).joined() for each in answers]
        except Exception as error:
            return Unfit.by("using a helper's result", error)
        rows = self._handler.context.request_processor or ()
        responses = (response for each in answers for response in each.responses)
        for row, (status, headers) in zip(rows, responses, strict=True):
            if status != 200:
                row.report_status(status)
            row.get_response_headers().update(headers)
        return values[0] if len(values) == 1 else list(itertools.chain.from_iterable(values))

    def _placed(self, arrays: list[Any]) -> list[Any]:
        """Raises ValueError if the stage uses several devices, and the number of its tensors has changed."""
        devices = self._devices or [None]
        if len(set(devices)) == 1:
            devices = devices[:1] * len(arrays)
        return [
            each.to(device, non_blocking=device.type == "cuda") if device and hasattr(each, "to") else each
            for each, device in zip(arrays, devices, strict=True)
        ]

    def _drop(self, unfit: Unfit) -> None:
        with self._lock:
            if self._trust is not Trust.DROPPED:
                self._helpers.close()
                self._note_dropped(unfit)

    def _note_dropped(self, unfit: Unfit) -> None:
        self._trust = Trust.DROPPED
        self._handler.description = replace(self._handler.description, preprocess_workers=0)
        self._handler.optimizer.drop(HELPERS, unfit.reason)
        if unfit.detail:
            logs.log.warning("What went wrong with the helpers: %s", unfit.detail)


def _not_run_again(unfit: Unfit) -> Fault:
    text = f"{unfit.reason}. Later requests are prepared without helpers"
    failure = Failure(kind="handler", type="UnfitForHelpers", message=f"{text}. {REMEDY}")
    return Fault(Remedy.NONE, f"Prediction failed: {text}", failure, HANDLER_FAILED)
