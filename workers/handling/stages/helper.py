"""What runs in a helper: the handler as it is, stopped as soon as its `preprocess` returns."""

import contextlib
import faulthandler
import mmap
import os
import signal
import sys
import time
from multiprocessing.connection import Connection
from typing import IO, Any, NamedTuple

from ts.utils.util import PredictionException
from workers.handling.handler import Handler
from workers.handling.stages import transfer
from workers.handling.stages.plan import Unfit
from workers.handling.stages.writes import HandlerWrites
from workers.messages import Request, Sample

DUMP_SIGNAL = signal.SIGUSR2  # Makes a helper write its stack and die.


class Prepared(NamedTuple):
    rest: bytes
    arrays: list[Any]  # As stored, until the worker has fetched them.
    responses: list[tuple[int, dict[str, str]]]  # The status and the headers so far, for each request.
    samples: list[Sample]
    seconds: float


class Refused(NamedTuple):
    message: Any
    status: Any


class Failed(NamedTuple):
    """The worker runs `preprocess` itself. If that works, it does without helpers, for this reason."""

    reason: str  # The model's description shows it to everyone.
    detail: str = ""  # For the log alone, since it may quote a request.

    @classmethod
    def by(cls, what: str, error: Exception) -> "Failed":
        return cls(f"{what} raised {type(error).__name__}", str(error))


Answer = Prepared | Refused | Failed


class _Stop(BaseException):
    """Not an Exception, so that the handler lets it pass."""


def main(handler: Handler, method: str, link: Connection, memory: mmap.mmap, dumps: IO[bytes]) -> None:
    faulthandler.enable(dumps)
    faulthandler.unregister(DUMP_SIGNAL)
    signal.signal(DUMP_SIGNAL, signal.SIG_DFL)
    faulthandler.register(DUMP_SIGNAL, dumps, chain=True)
    _keep_to_one_core(handler)
    helper = _Helper(handler, method, memory)
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            link.send(helper.answer(link.recv()))


def _keep_to_one_core(handler: Handler) -> None:
    """Neither a GPU nor a pool of threads survives a fork."""
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    handler.context.system_properties.update(device="cpu", gpu_id=None)
    handler.optimizer.device = "cpu"
    target = handler.entry.target
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(1)
        torch.cuda.is_available = lambda: False  # For handlers that choose their device on each call.
        for name in ("device", "map_location"):
            if isinstance(device := vars(target).get(name), str | torch.device):
                setattr(target, name, type(device)("cpu"))


class _Helper:
    """It is also its handler's channel to the clients, which it cannot reach."""

    def __init__(self, handler: Handler, method: str, memory: mmap.mmap) -> None:
        self._handler = handler
        self._memory = memory
        self._preprocess = getattr(handler.entry.target, method)
        setattr(handler.entry.target, method, self._preprocess_and_stop)
        self._writes = HandlerWrites(
            handler.spec.model_dir, {"self": handler.entry.target, "context": handler.context}
        )
        self._answer: Answer | None = None
        self._exchanges: list[Any] = []

    def answer(self, requests: list[Request]) -> Answer:
        self._answer = None
        self._exchanges = self._handler.begin(self._handler.context, requests, self)
        try:
            self._handler.call(requests, self._handler.context)
        except _Stop:
            pass
        except Exception as error:
            return self._answer or _failed(error)
        return self._answer or Failed("the handler did not call preprocess")

    def send(self, pieces: Any) -> None:
        raise Unfit("the handler streams before preprocess has returned")

    def departed(self) -> list[int]:
        return []

    def _preprocess_and_stop(self, *args: Any, **kwargs: Any) -> None:
        try:
            self._answer = self._answer or self._prepare(args, kwargs)
        except Exception as error:
            if type(error) is PredictionException:
                self._answer = Refused(str(error.message), error.error_code)
            else:
                self._answer = _failed(error)
        raise _Stop

    def _prepare(self, args: Any, kwargs: Any) -> Prepared | Failed:
        handler = self._handler
        handler.samples()  # What came before `preprocess` is recorded by the worker.
        before, started = self._writes.snapshot(), time.perf_counter()
        value = self._preprocess(*args, **kwargs)
        if written := self._writes.since(before):
            raise Unfit(f"preprocess writes to {written}, which the rest of the handler would not see")
        try:
            rest, arrays = transfer.Parted.of(value)
        except Exception as error:
            return Failed.by("given the result of preprocess, pickle", error)
        responses = [
            (each.get_response_status_code(), each.get_response_headers()) for each in self._exchanges
        ]
        stored = transfer.store(arrays, self._memory)
        return Prepared(rest, stored, responses, handler.samples(), time.perf_counter() - started)


def _failed(error: Exception) -> Failed:
    return Failed(str(error)) if isinstance(error, Unfit) else Failed.by("a helper", error)
