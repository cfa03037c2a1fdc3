"""Run a handler in the worker's own thread, inside the server's process."""

import contextlib
import ctypes
import functools
import gc
import importlib
import logging
import math
import os
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from typing import Any

from workers import host, logs
from workers.failures import describe_stack
from workers.handling.async_handler import AsyncHandler
from workers.handling.handler import Handler, Interrupted
from workers.handling.modules import PrivateModules
from workers.messages import Request
from workers.placement import rules as placement
from workers.placement.scan import Source
from workers.runners.base import Calls, Channel, Fault, Outcome, Remedy
from workers.runners.turns import turns
from workers.scheduling import modes
from workers.spec import ModelSpec

# How long one other load may keep us waiting before we go to a process instead.
STARTUP_PATIENCE_S = 20.0
PATIENCE_S = 0.5

_serving = threading.local()  # `.runner`, in a thread that serves without a working directory of its own.


class ThreadRunner:
    death: Fault | None = None  # A thread cannot die between calls.

    def __init__(
        self, spec: ModelSpec, source: Source, *, at_startup: bool, on_start: Callable[[], None]
    ) -> None:
        self.pid = os.getpid()
        self._spec = spec
        self._source = source
        self._on_start = on_start
        self._may_move = spec.isolation == "auto"
        self._patience_s = STARTUP_PATIENCE_S if at_startup else PATIENCE_S
        self._modules: PrivateModules | None = PrivateModules(spec.model_dir, source.names, self._late_turn)
        self._handler: Handler | None = modes.handler_class(spec)(spec, "cpu", self._thread_only)
        self._thread_id = 0
        self._own_cwd = False
        self._undo_load = contextlib.ExitStack()
        self._needs_process = ""
        self._lock = threading.Lock()  # So that an interruption lands in the handler, or not at all.
        self._in_handler = False
        self._interrupted = False

    def start(self) -> Fault | None:
        self._thread_id = threading.get_ident()
        self._on_start()
        if self._source.uses_torch:
            importlib.import_module("torch")  # Outside the turn: it is slow, and the same for everyone.
        self._own_cwd = host.detach_working_directory()
        if not self._take_turn(self._patience_s):
            return Fault(Remedy.DETOUR, placement.AFTER_HUNG_LOAD if turns.hung else placement.NO_TURN)
        if self._may_move and turns.serving and placement.load_disturbs_others(self._source):
            return Fault(Remedy.DETOUR, placement.DISTURBS_OTHERS)
        return None

    def load(self, threads: int) -> Outcome:
        assert self._handler is not None and self._modules is not None
        with self._undo_load as undo:
            undo.callback(turns.release, self)
            if not self._own_cwd:
                with contextlib.suppress(FileNotFoundError):  # It was removed, so there is no way back.
                    undo.callback(os.chdir, os.getcwd())
            os.chdir(self._spec.model_dir)
            undo.enter_context(_root_logger_kept())
            undo.callback(self._modules.hide)
            importlib.invalidate_caches()
            self._modules.show()
            outcome = self._guarded(self._handler.load, threads)
            if outcome.fault is None:
                turns.serving.add(self)
        if not self._own_cwd and self._may_move:
            _watch_relative_paths()
            _serving.runner = self
        return outcome

    def run(self, requests: list[Request], channel: Channel, threads: int) -> Outcome:
        assert self._handler is not None
        outcome = self._guarded(self._handler.run, requests, channel, threads)
        # Even if the handler caught what we raised and went on to some result.
        return Outcome(fault=Fault(Remedy.MOVE, self._needs_process)) if self._needs_process else outcome

    def overlap(self, calls: Calls, threads: int) -> Fault | None:
        assert isinstance(self._handler, AsyncHandler)
        return self._guarded(self._handler.overlap, calls, threads).fault

    def interrupt(self, report: Callable[[str, str], None]) -> None:
        """This stops Python code at once. It waits out a sleep or a lock, and a bare `except` swallows it."""
        frame = sys._current_frames().get(self._thread_id)
        stack = traceback.extract_stack(frame) if frame else traceback.StackSummary()
        with self._lock:
            self._interrupted = True
            if self._in_handler:
                _raise_in(self._thread_id, Interrupted)
                turns.hung |= turns.holds(self)
        if turns.holds(self) and self._modules is not None:
            self._modules.hide()
            self._modules.release_import_locks()
            self._undo_load.pop_all().close()
        turns.serving.discard(self)
        turns.release(self)
        report(*describe_stack(stack, self._spec.model_dir))

    def close(self) -> None:
        turns.serving.discard(self)
        turns.release(self)
        _serving.runner = None
        logs.current.stdout.flush()
        logs.current.stderr.flush()
        self._handler = self._modules = None
        gc.collect()  # Modules are cycles, and the model's memory goes only with them.

    def _guarded(self, call: Callable[..., Outcome], *args: Any) -> Outcome:
        with self._lock:
            if self._interrupted:
                raise Interrupted
            self._in_handler = True
        try:
            return call(*args)
        finally:
            with self._lock:
                self._in_handler = False
                if self._interrupted:
                    _raise_in(self._thread_id, None)

    def _take_turn(self, patience_s: float) -> bool:
        if self._may_move:
            return turns.take(self, patience_s, lambda: self._interrupted or turns.hung)
        return turns.take(self, math.inf, lambda: self._interrupted)

    @contextlib.contextmanager
    def _late_turn(self) -> Iterator[None]:
        if not self._take_turn(PATIENCE_S):
            self.leave(placement.LATE_IMPORT)
        try:
            yield
        finally:
            turns.release(self)

    def check_path(self, path: object) -> None:
        if self._in_handler and isinstance(path, str | bytes) and not os.path.isabs(path):
            self.leave(placement.RELATIVE_PATH)

    def leave(self, reason: str) -> None:
        self._needs_process = reason
        raise placement.NeedsProcess(reason)

    def _thread_only(self, error: BaseException) -> str:
        return placement.thread_only_reason(error, self._spec, self._source) if self._may_move else ""


def _raise_in(thread_id: int, error: type[BaseException] | None) -> None:
    """None withdraws an exception that has not been raised yet."""
    ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread_id), error and ctypes.py_object(error))


@contextlib.contextmanager
def _root_logger_kept() -> Iterator[None]:
    """Other models log through the root logger too, so what a load does to it is undone."""
    root = logging.getLogger()
    handlers, level = list(root.handlers), root.level
    try:
        yield
    finally:
        root.handlers = handlers
        root.setLevel(level)


@functools.cache
def _watch_relative_paths() -> None:
    """Catch the relative paths that the source did not show, before they open another model's file."""

    def audit(event: str, args: tuple[Any, ...]) -> None:
        if event in ("open", "os.listdir", "os.scandir") and (runner := getattr(_serving, "runner", None)):
            runner.check_path(os.fspath(args[0]) if isinstance(args[0], os.PathLike) else args[0])

    sys.addaudithook(audit)
