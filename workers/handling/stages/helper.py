"""What runs in a helper: a call of the handler as it is, stopped as soon as its stage returns."""

import contextlib
import faulthandler
import mmap
import os
import signal
import sys
import time
from collections.abc import Sequence
from multiprocessing.connection import Connection
from typing import IO, TYPE_CHECKING, Any, NamedTuple

from workers.handling import diagnosis
from workers.handling.stages import transfer
from workers.handling.stages.stage import Prepare, Stage, Unfit
from workers.messages import Request, Sample
from workers.outcome import Fault

if TYPE_CHECKING:
    from workers.handling.handler import Handler

DUMP_SIGNAL = signal.SIGUSR2  # Makes a helper write its stack and die.


class Prepared(NamedTuple):
    rest: bytes
    arrays: list[Any]  # As stored, until the worker has fetched them.
    responses: list[tuple[int, dict[str, str]]]  # The status and headers that `preprocess` set for each row.
    samples: Sequence[Sample]
    seconds: float


# A fault is what the stage raised. None says that the call ended before it reached the stage.
Answer = Prepared | Unfit | Fault | None


class _Stop(BaseException):
    """Not an Exception, so that the handler lets it pass."""


def main(handler: "Handler", stage: Stage, link: Connection, memory: mmap.mmap, dumps: IO[bytes]) -> None:
    faulthandler.enable(dumps)
    faulthandler.unregister(DUMP_SIGNAL)
    signal.signal(DUMP_SIGNAL, signal.SIG_DFL)
    faulthandler.register(DUMP_SIGNAL, dumps, chain=True)
    _adapt_to_the_fork(handler)
    helper = _Helper(handler, stage, memory)
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            link.send(helper.answer(link.recv()))


def _adapt_to_the_fork(handler: "Handler") -> None:
    """Neither a GPU nor a pool of threads survives a fork, and every fork would draw the same numbers."""
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    handler.context.system_properties.update(device="cpu", gpu_id=None)
    handler.optimizer.device = "cpu"
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed()
    if torch := sys.modules.get("torch"):
        torch.default_generator.seed()
        torch.set_num_threads(1)
        torch.cuda.is_available = lambda: False  # For handlers that choose their device on each call.
        for name in ("device", "map_location"):
            if isinstance(device := getattr(handler.target, "__dict__", {}).get(name), str | torch.device):
                setattr(handler.target, name, type(device)("cpu"))


class _Helper:
    """It is also its handler's channel to the clients, which it cannot reach."""

    def __init__(self, handler: "Handler", stage: Stage, memory: mmap.mmap) -> None:
        self._handler, self._stage, self._memory = handler, stage, memory
        self._answer: Answer = None

    def answer(self, requests: list[Request]) -> Answer:
        self._answer = None
        call = self._handler.open(requests, self)
        with contextlib.suppress(_Stop, Exception):  # The worker meets any error before the stage by itself.
            self._stage.run(call, self._prepare_and_stop)
        return self._answer

    def send(self, pieces: Any) -> None:
        self._answer = Unfit(f"the handler streams before {self._stage.name} has returned")
        raise _Stop

    def departed(self) -> list[int]:
        return []

    def _prepare_and_stop(self, prepare: Prepare) -> None:
        self._answer = self._answer or self._prepare(prepare)
        raise _Stop

    def _prepare(self, prepare: Prepare) -> Answer:
        handler, started = self._handler, time.perf_counter()
        handler.samples()  # What came before the stage is recorded by the worker.
        try:
            _, parted = self._stage.watch(prepare)
        except Exception as error:
            return self._stage.lost_write() or diagnosis.from_exception(error, handler.spec, "cpu")
        if isinstance(parted, Unfit):
            return parted
        rows = handler.context.request_processor or ()
        responses = [(row.get_response_status_code(), row.get_response_headers()) for row in rows]
        try:
            stored = transfer.store(parted.arrays, self._memory)
        except Exception as error:  # With no answer at all, the worker would run the stage again.
            return Unfit.by(f"passing the result of {self._stage.name}", error)
        return Prepared(parted.rest, stored, responses, handler.samples(), time.perf_counter() - started)
