"""Run a handler in the worker's own thread, inside the server's process."""

import contextlib
import functools
import importlib
import logging
import math
import os
import socket
import sys
import threading
import time
import traceback
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from workers import host, logs
from workers.failures import Failure, describe_stack
from workers.handling.handler import Handler
from workers.handling.modules import PrivateModules
from workers.handling.native.calls import ServerConnection, disconnected
from workers.handling.repeats import may_repeat
from workers.messages import Request
from workers.outcome import Call, Channel, Fault, Interrupted, Outcome, Remedy
from workers.placement import rules
from workers.placement.scan import ScannedCode
from workers.runners import interrupts, leftovers
from workers.runners.load_lock import load_lock
from workers.runners.shared_state import SharedState
from workers.spec import ModelSpec

# How long one other load may keep us waiting before we go to a process instead.
STARTUP_LOCK_WAIT_S = 20.0
LOCK_WAIT_S = 0.5
SAFE_POINT_WAIT_S = 0.15  # How long to look for a point at which a thread can be interrupted cleanly.
_CALLED = (
    "another model's load calls this one, and only one thread loads at a time. "
    'Give one of the two models isolation = "process"'
)

_serving = threading.local()  # `.runner`, in a thread that serves without a working directory of its own.


class ThreadRunner:
    killable, shares_gil, asked_to_leave = False, True, False
    death: Fault | None = None

    def __init__(
        self,
        spec: ModelSpec,
        source: ScannedCode,
        *,
        at_startup: bool,
        on_start: Callable[[], None],
        on_connection: Callable[[socket.socket], None],
        on_death: Callable[[], None],
    ) -> None:
        self.pid = os.getpid()
        self.pids = [self.pid]
        self._spec = spec
        self._source = source
        self._on_start = on_start
        self._may_move = spec.isolation == "auto"
        self._wait_s = STARTUP_LOCK_WAIT_S if at_startup else LOCK_WAIT_S
        self._modules: PrivateModules | None = PrivateModules(
            spec.model_dir, source.names, self._lock_for_late_import
        )
        self._on_connection, self._on_death = on_connection, on_death
        self._connection = ServerConnection(self._connect, self._on_break)
        self._handler = Handler(spec, "cpu", self._connection, self._thread_only)
        self._thread_id = 0
        self._own_cwd = False
        self._undo_load = contextlib.ExitStack()
        self._state_before: SharedState | None = None  # While it loads.
        self._needs_process = ""
        self._lock = threading.Lock()  # So that an interruption lands in the handler, or not at all.
        self._in_handler = False
        self._interrupted = False

    def start(self) -> Fault | None:
        self._thread_id = threading.get_ident()
        self._on_start()
        if self._source.uses_torch:
            importlib.import_module("torch")  # Outside the load lock: it is slow, and the same for everyone.
        self._own_cwd = host.detach_working_directory()
        if not self._take_lock(self._wait_s):
            if not (self._may_move or self._interrupted):
                failure = Failure(kind="load", type="Deadlock", message=_CALLED)
                return Fault(Remedy.REPLACE, failure.type, failure)
            return Fault(Remedy.MOVE_ONCE, rules.AFTER_HUNG_LOAD if load_lock.hung else rules.LOAD_LOCK_BUSY)
        if self._may_move and load_lock.serving and rules.load_disturbs_others(self._source):
            return Fault(Remedy.MOVE_ONCE, rules.DISTURBS_OTHERS)
        return None

    def load(self, threads: int) -> Outcome:
        assert self._modules is not None
        with self._undo_load as undo:
            undo.callback(load_lock.release, self)
            if not self._own_cwd:
                with contextlib.suppress(FileNotFoundError):  # It was removed, so there is no way back.
                    undo.callback(os.chdir, os.getcwd())
            os.chdir(self._spec.model_dir)
            root = logging.getLogger()  # Other models log through it too.
            undo.callback(setattr, root, "handlers", list(root.handlers))
            undo.callback(root.setLevel, root.level)
            undo.callback(setattr, sys, "argv", sys.argv)
            sys.argv = sys.argv[:1]  # The server's arguments would reach a handler's `parse_args`.
            undo.callback(self._modules.hide)
            importlib.invalidate_caches()
            self._modules.show()
            outcome = self._guarded(self._load_watched if self._may_move else self._handler.load, threads)
            if outcome.fault is None:
                load_lock.serving.add(self)
        if not self._own_cwd and self._may_move:
            _watch_relative_paths()
            _serving.runner = self
        return outcome

    def run(self, requests: list[Request], channel: Channel, threads: int) -> Outcome:
        outcome = self._guarded(self._handler.run, requests, channel, threads)
        # Even if the handler caught what we raised and went on to some result.
        return Outcome(fault=Fault(Remedy.MOVE, self._needs_process)) if self._needs_process else outcome

    def serve(self, calls: Iterable[Call], threads: int) -> Fault | None:
        return self._guarded(self._handler.serve, calls, threads).fault

    def interrupt(self, report: Callable[[str, str], None]) -> None:
        """This stops Python code. It waits out a sleep or a lock, and a bare `except` swallows it."""
        frame = sys._current_frames().get(self._thread_id)
        stack = traceback.extract_stack(frame) if frame else traceback.StackSummary()
        with self._lock:
            self._interrupted = True
            load_lock.hung |= self._in_handler and load_lock.holds(self)
        if not self._try_to_stop():
            threading.Thread(target=self._keep_trying_to_stop, name="interrupter", daemon=True).start()
        if load_lock.holds(self) and (modules := self._modules):  # Its thread may reach `close` meanwhile.
            modules.hide()
            modules.release_import_locks()
            self._put_state_back()
            self._undo_load.pop_all().close()
        load_lock.serving.discard(self)
        load_lock.release(self)
        report(*describe_stack(stack, self._spec.model_dir))

    def close(self) -> None:
        load_lock.serving.discard(self)
        load_lock.release(self)
        _serving.runner = None
        logs.current.stdout.flush()
        logs.current.stderr.flush()
        self._connection.close()
        modules, self._modules = self._modules, None
        self._handler.ended.set()
        # The handler goes first, so that its `__del__` finds its module whole.
        instances = weakref.WeakValueDictionary[int, Any]()
        with contextlib.suppress(AttributeError, TypeError):  # It did not load, or cannot be referred to.
            instances[0] = self._handler.target
        del self._handler
        leftovers.take_apart(modules.modules if modules else [], *instances.values())
        leftovers.collect_soon()

    def _load_watched(self, threads: int) -> Outcome:
        self._state_before = SharedState(self._spec, self._source)
        outcome = self._handler.load(threads)
        if changed := self._put_state_back():
            return Outcome(fault=Fault(Remedy.MOVE, f"{rules.CHANGED_THE_PROCESS} ({changed})"))
        return outcome

    def _put_state_back(self) -> str:
        """Once another has the load lock, a change may be another model's."""
        state, self._state_before = self._state_before, None
        return state.put_back() if state is not None and load_lock.holds(self) else ""

    def _try_to_stop(self) -> bool:
        with self._lock:
            return not self._in_handler or interrupts.try_to_raise(self._thread_id, self._spec.model_dir)

    def _keep_trying_to_stop(self) -> None:
        patient_until = time.monotonic() + SAFE_POINT_WAIT_S
        while time.monotonic() < patient_until:
            time.sleep(0.0005)
            if self._try_to_stop():
                return
        # It is hardly ever seen in its own code, so make that code stop by itself when it next runs.
        if modules := self._modules:
            leftovers.take_apart(modules.modules)
        while not self._try_to_stop():
            time.sleep(0.05)

    def _connect(self) -> socket.socket:
        ours, theirs = socket.socketpair()
        self._on_connection(theirs)
        return ours

    def _on_break(self) -> None:
        self.death = disconnected()
        self._on_death()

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
                    interrupts.withdraw(self._thread_id)

    def _take_lock(self, wait_s: float) -> bool:
        if self._may_move:
            return load_lock.acquire(self, wait_s, lambda: self._interrupted or load_lock.hung)
        return load_lock.acquire(self, math.inf, lambda: self._interrupted)

    @contextlib.contextmanager
    def _lock_for_late_import(self) -> Iterator[None]:
        # A move costs the requests in hand, so another model's load is given time to finish.
        if not self._take_lock(LOCK_WAIT_S if may_repeat(self._spec) else self._spec.response_timeout_s / 2):
            self._leave(rules.LATE_IMPORT)
        try:
            yield
        finally:
            load_lock.release(self)

    def check_path(self, path: object) -> None:
        if self._in_handler and isinstance(path, str | bytes | os.PathLike) and not os.path.isabs(path):
            self._leave(rules.RELATIVE_PATH)

    def _leave(self, reason: str) -> None:
        self._needs_process = reason
        raise rules.NeedsProcess(reason)

    def _thread_only(self, error: BaseException) -> str:
        return rules.thread_only_reason(error, self._spec, self._source) if self._may_move else ""


@functools.cache
def _watch_relative_paths() -> None:
    """Catch the relative paths that the source did not show, before they open another model's file."""

    def audit(event: str, args: tuple[Any, ...]) -> None:
        if event in ("open", "os.listdir", "os.scandir") and (runner := getattr(_serving, "runner", None)):
            runner.check_path(args[0])

    sys.addaudithook(audit)
