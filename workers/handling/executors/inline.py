"""Call a handler with one batch, and make an outcome of whatever it does."""

import threading
import time
from collections.abc import Iterable, Mapping
from typing import Any

from ts.context import Context
from workers.handling.executors.loaded import Loaded
from workers.handling.native.calls import Caller
from workers.messages import Reply, Request
from workers.outcome import Call, Channel, Fault, Interrupted, Outcome, Stages

MAX_STAGE_CHARS = 64


class InlineExecutor:
    """The other executors extend it, since a warm-up sample runs this way in every mode."""

    def __init__(self, loaded: Loaded) -> None:
        self.loaded = loaded

    def run(self, requests: list[Request], channel: Channel) -> Outcome:
        loaded = self.loaded
        call = OpenCall(loaded, loaded.context, loaded.caller, requests, channel)
        try:
            outcome = call.encode(self.results(call))
        except Interrupted:
            raise
        except BaseException as error:
            outcome = Outcome(fault=loaded.diagnose(error))
        return call.close(outcome)

    def results(self, call: "OpenCall") -> Any:
        return call.run(call.prepare())

    def serve(self, calls: Iterable[Call]) -> Fault | None:
        """Take calls as they come, and return the fault that ends the worker, if one does.

        Iterating blocks. It ends once the worker should stop and every call is finished.
        """
        raise NotImplementedError("Only a mode with a depth is served")


class OpenCall:
    """The steps of one call. It is also the handler's channel, which any of the handler's threads may use."""

    __slots__ = ("_caller", "_channel", "_closed", "_loaded", "_lock", "_started", "context", "requests")

    def __init__(
        self, loaded: Loaded, context: Context, caller: Caller, requests: list[Request], channel: Channel
    ) -> None:
        loaded.gpu.apply()
        self.context, self.requests = context, requests
        self._loaded, self._caller, self._channel = loaded, caller, channel
        self._lock = threading.Lock()
        self._closed = False
        caller.requests = requests
        context.stage_marks = []
        self._started = time.perf_counter()

    def prepare(self) -> list[Any]:
        entry = self._loaded.entry
        return [entry.prepare(entry.decode(request)) for request in self.requests]

    def run(self, items: list[Any]) -> Any:
        """A result for each request or one fault for them all, or an awaitable of that."""
        self.context.begin_stage("predict")
        return self._loaded.entry.run(items, self.context, self)

    def encode(self, results: list[Any] | Fault) -> Outcome:
        self.context.begin_stage("encode")
        if isinstance(results, Fault):
            return Outcome(fault=results)
        return Outcome(list(map(self._loaded.entry.encode, results)))

    def close(self, outcome: Outcome) -> Outcome:
        with self._lock:  # A thread that outlives its call must not reach the clients of the next.
            self._closed = True
        self._caller.requests = ()
        ended = time.perf_counter()
        outcome.handler_s = ended - self._started
        outcome.stages = _stages(self._started, self.context.stage_marks, ended)
        outcome.samples = self._loaded.samples()
        outcome.description = self._loaded.redescribe()
        return outcome

    def send(self, pieces: Mapping[int, Reply | Fault]) -> None:
        with self._lock:
            if not self._closed:
                self._channel.send(pieces)

    def departed(self) -> list[int]:
        with self._lock:
            return list(range(len(self.requests))) if self._closed else self._channel.departed()


def _stages(started: float, marks: list[tuple[str, float]], ended: float) -> Stages:
    stages, name, since = [], "decode", started
    for following, at in marks:
        if following != "preprocess" or name != "predict":  # What comes before preprocess counts with it.
            stages.append((name, at - since))
            since = at
        name = str(following)[:MAX_STAGE_CHARS]
    stages.append((name, ended - since))
    return stages
