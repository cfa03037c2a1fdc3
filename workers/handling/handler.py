"""Load a handler and call it. Thread and process workers both run this."""

import threading
import time
import traceback
from collections.abc import Callable, Iterable
from dataclasses import replace

from workers import clock, host
from workers.failures import Failure
from workers.handling import diagnosis
from workers.handling.entry import Entry
from workers.handling.executors.inline import InlineExecutor
from workers.handling.executors.loaded import Loaded
from workers.handling.executors.overlapping import OverlappingExecutor
from workers.handling.executors.staged import StagedExecutor
from workers.handling.loop import close_event_loop
from workers.handling.modes import choose_mode
from workers.handling.native.calls import ServerConnection
from workers.handling.torch_threads import TorchThreads
from workers.messages import Request
from workers.outcome import Call, Channel, Fault, Interrupted, Outcome, Remedy
from workers.spec import ModelSpec

_EXECUTORS = {
    "inline": InlineExecutor,
    "stepped": InlineExecutor,  # The worker makes the steps, and the entry says which is a request's last.
    "overlapping": OverlappingExecutor,
    "staged": StagedExecutor,
}
_PICKLED_CLASS = (
    "A pickle names a class by the module that it was in when saved, and this server has no such class. "
    "Save the model's state_dict() alone, or define the class in the archive's model file"
)


class Handler:
    """An entry and its executor. Whatever the model's code does, short of `Interrupted`, is an outcome."""

    entry: Entry  # These two, once it has loaded.
    _executor: InlineExecutor

    def __init__(
        self,
        spec: ModelSpec,
        device: str,
        connection: ServerConnection,
        thread_only: Callable[[BaseException], str] = lambda error: "",
    ) -> None:
        """`thread_only` gives a reason to use a process, if a process would not have met that error."""
        self.spec = spec
        self._device = device
        self._connection = connection
        self._thread_only = thread_only
        self._threads = TorchThreads()

    def load(self, threads: int) -> Outcome:
        try:
            self._threads.apply(threads)
            loaded = Loaded(self.spec, self._device, threads, self._connection, self._diagnose)
            self.entry = loaded.entry
            self._executor = _EXECUTORS[choose_mode(self.spec, loaded.description).executor](loaded)
        except Interrupted:
            raise
        except BaseException as error:
            close_event_loop()
            failure = Failure.from_exception("load", error, self.spec.model_dir)
            if _is_unpickling_a_stranger(error):
                failure = replace(failure, message=f"{failure.message}. {_PICKLED_CLASS}")
            return Outcome(fault=self._move(error) or Fault(Remedy.REPLACE, failure.type, failure))
        if self.spec.optimize != "off" and _has_own_process():
            host.keep_freed_memory()
        return Outcome(samples=loaded.samples(), description=loaded.redescribe() or loaded.description)

    def run(self, requests: list[Request], channel: Channel, threads: int) -> Outcome:
        self._threads.apply(threads)
        return self._executor.run(requests, channel)

    def serve(self, calls: Iterable[Call], threads: int) -> Outcome:
        """For a mode with a depth. It returns when the calls end, or with the fault that ends the worker."""
        if self._device != "cpu":  # Beside a GPU, torch's idle threads would spin on the helpers' cores.
            threads = max(threads - (self._executor.loaded.description.preprocess_workers or 0), 1)
        self._threads.apply(threads)
        if _has_own_process():  # These executors keep deadlines, and only the server has a watchdog.
            threading.Thread(target=_tick_for_ever, name="clock", daemon=True).start()
        return Outcome(fault=self._executor.serve(calls))

    def _diagnose(self, error: BaseException) -> Fault:
        return self._move(error) or diagnosis.from_exception(error, self.spec, self._device)

    def _move(self, error: BaseException) -> Fault | None:
        reason = self._thread_only(error)
        return Fault(Remedy.MOVE, reason) if reason else None


def _has_own_process() -> bool:
    return threading.current_thread() is threading.main_thread()


def _tick_for_ever() -> None:
    while True:
        clock.tick()
        time.sleep(clock.TICK_S)


def _is_unpickling_a_stranger(error: BaseException) -> bool:
    functions = (frame.f_code.co_name for frame, _ in traceback.walk_tb(error.__traceback__))
    missing = isinstance(error, ModuleNotFoundError | AttributeError)
    return missing and ("find_class" in functions or str(error).startswith("Can't get attribute"))
