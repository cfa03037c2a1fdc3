"""The user's side of `--pdb`. The debugger itself is `workers/runners/process/debugger.py`, in the child."""

import contextlib
import math
import os
import socket
import sys
import termios
from collections.abc import Iterator
from dataclasses import fields
from typing import Any

import anyio
from anyio import to_thread

from app.cli.output.terminal import console, plain
from app.cli.replay.case import NotTried, within
from app.cli.replay.report import one_line
from workers import clock, wire
from workers.failures import Failure
from workers.runners.process.child import DebuggedSpec
from workers.runners.process.debugger import LOADING, STOP_SIGNAL, STOPPED
from workers.scheduling.worker import Worker
from workers.spec import ModelSpec

# It is added to the pool's deadlines, so that none ends a session. We watch for the real ones.
_EXTRA_S = 10**8
_STOP_S = 2.0  # For a stuck handler to reach the debugger. Native code never does.


class Debugging:
    """One worker's life under the debugger."""

    def __init__(self, spec: ModelSpec, before: Failure | None = None) -> None:
        """With `before`, it stops ahead of the line where that happened."""
        if spec.command or spec.ranks:
            what = "another engine's server" if spec.command else "several ranks (parallelType)"
            raise NotTried(f"--pdb does not go with {what}; replay it without")
        self.stopped = self.is_hanging = False
        self.hang: Failure | None = None
        self._usual, self._before = spec, before
        self._worker: Worker | None = None
        self._since = math.inf  # When the handler last got going. It is infinite while the user has it.
        self._place = "", ""

    @property
    def spec(self) -> DebuggedSpec:
        spec = self._usual
        changes: dict[str, Any] = {
            "response_timeout_s": spec.response_timeout_s + _EXTRA_S,
            "startup_timeout_s": spec.startup_timeout_s + _EXTRA_S,
            "preprocess_workers": 0,  # The debugger is in the worker's own process.
            "break_at": self._before.location if self._before else "",
        }
        return DebuggedSpec(**{each.name: getattr(spec, each.name) for each in fields(spec)} | changes)

    def afresh(self) -> "Debugging":
        return Debugging(self._usual, self._before)

    def takes(self, worker: Worker) -> bool:
        """Whether this worker's new connection is its debugger's."""
        if self._worker is None and isinstance(worker.spec, DebuggedSpec):
            self._worker = worker
            return True
        return False

    async def attend(self, sock: socket.socket) -> None:
        """Give the terminal to the debugger each time that it stops."""
        link = wire.Link(sock)
        try:
            with _restoring_terminal(), contextlib.suppress(EOFError, OSError):  # The child has ended.
                while True:
                    kind, *details = await to_thread.run_sync(link.receive, abandon_on_cancel=True)
                    self._since = math.inf if kind == STOPPED else clock.now()
                    if kind == STOPPED:
                        self._announce(*details)
                        socket.send_fds(sock, [b"!"], [0, 1])
                    elif kind != LOADING:
                        console().print()  # The input may have ended at the prompt.
        finally:
            self._since = clock.now()
            link.hang_up()
            link.close()

    async def watch(self) -> None:
        """Return once the handler has hung, and the user has seen that if it could be shown."""
        while not ((worker := self._worker) and self._is_overdue(worker)):
            await anyio.sleep(clock.TICK_S)
        self.is_hanging, limit = True, self._limit_s(worker)
        if not self.stopped and not self._before:
            os.kill(worker.pid, STOP_SIGNAL)
            given_up = clock.now() + _STOP_S
            while self._since == math.inf or not (self.stopped or clock.now() > given_up):
                await anyio.sleep(clock.TICK_S)
        if not self.stopped:
            found: list[tuple[str, str]] = []
            worker.runner.interrupt(lambda *place: found.append(place))
            await to_thread.run_sync(worker.thread.join)
            self._place = found[0] if found else self._place
        self.hang = Failure(
            kind="timeout" if worker.loaded else "load",
            type="Timeout",
            message=f"no answer within responseTimeout ({limit:g} s)"
            if worker.loaded
            else f"not loaded within startupTimeout ({limit:g} s)",
            location=self._place[0],
            traceback=self._place[1],
        )

    def _limit_s(self, worker: Worker) -> float:
        return self._usual.response_timeout_s if worker.loaded else self._usual.startup_timeout_s

    def _is_overdue(self, worker: Worker) -> bool:
        return clock.now() > max(worker.deadline - _EXTRA_S, self._since + self._limit_s(worker))

    def _announce(self, cause: str, location: str, stack: str) -> None:
        where = within(location, self._usual.model_dir)
        if self._before is None:
            said = (
                f"Stopped at {where}, after {one_line(cause)}."
                if cause
                else f"Stopped where it is stuck, at {where}."
            )
            console().print(plain(f"{said} `p NAME`, `where` and `up` look around, and `q` ends.", "bold"))
        elif not self.stopped:
            verb = "hung" if self._before.type == "Timeout" else "crashed"
            said = f"Stopped just before the line that {verb}, {where}."
            console().print(plain(f"{said} `c` runs it, and stops if it is reached again. `q` ends.", "bold"))
        sys.stdout.flush()
        self.stopped, self._place = True, (location, stack)


@contextlib.contextmanager
def _restoring_terminal() -> Iterator[None]:
    """A child that is killed at its prompt leaves the terminal as readline had set it."""
    modes = termios.tcgetattr(0) if os.isatty(0) else None
    try:
        yield
    finally:
        if modes:
            with contextlib.suppress(termios.error):
                termios.tcsetattr(0, termios.TCSANOW, modes)
