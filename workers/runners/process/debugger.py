"""A handler under pdb, for `relight replay --pdb`. The other side is `app/cli/replay/debugging.py`.

The child has no terminal. At each stop it says where it is, and is sent the user's input and output.
"""

import asyncio
import gc
import os
import pdb
import signal
import socket
import sys
import traceback
from collections.abc import Iterator
from pathlib import Path
from types import FrameType
from typing import Any

from workers import wire
from workers.failures import Failure, describe_stack, in_handler
from workers.handling.handler import Handler
from workers.handling.native.calls import ServerConnection
from workers.outcome import Fault
from workers.spec import ModelSpec

STOP_SIGNAL = signal.SIGUSR1  # The handler's time is up: stop where it is.
# The child's messages. A stop comes with its cause, its line and its stack.
LOADING, STOPPED, RESUMED = "loading", "stopped", "resumed"

Frames = list[tuple[FrameType, int]]  # Outermost first, each with its line.


class DebuggedHandler(Handler):
    """It stops once, where the handler raises or is stuck; or with a `line`, before each run of that."""

    def __init__(
        self, spec: ModelSpec, device: str, connection: ServerConnection, user: socket.socket, line: str
    ) -> None:
        super().__init__(spec, device, connection)
        self._debugger, self._line = _Debugger(user, spec.model_dir), line
        self._may_stop = not line
        diagnose = self.diagnose

        def diagnose_and_stop(error: BaseException) -> Fault:
            if (fault := diagnose(error)).failure:  # A refusal is an answer.
                self._post_mortem(error)
            return fault

        self.diagnose = diagnose_and_stop  # type: ignore[assignment]
        signal.signal(STOP_SIGNAL, self._stop_where_stuck)

    def _load(self, threads: int) -> None:
        self._debugger.link.send(LOADING)
        if self._line:
            self._debugger.break_at(self._line)
        try:
            super()._load(threads)
        except BaseException as error:
            self._post_mortem(error)
            raise

    def _post_mortem(self, error: BaseException) -> None:
        cause = Failure.from_exception("handler", error, self.spec.model_dir)
        self._stop(list(traceback.walk_tb(error.__traceback__)), f"{cause.type}: {cause.message}")

    def _stop_where_stuck(self, _: int, frame: FrameType | None) -> None:
        stacks = [list(traceback.walk_stack(frame))[::-1]]
        if asyncio._get_running_loop():  # Unless the handler blocks the loop, it is in a task that waits.
            tasks = [list(_awaiting(task.get_coro())) for task in asyncio.all_tasks()]
            stacks += sorted(tasks, key=lambda stack: not any(in_handler(_file(f)) for f, _ in stack))
        self._stop(next((each for each in stacks if _own(each, self.spec.model_dir)), stacks[0]), "")

    def _stop(self, frames: Frames, cause: str) -> None:
        if self._may_stop and frames:
            self._may_stop = False
            self._debugger.inspect(frames, cause)


class _Debugger(pdb.Pdb):
    def __init__(self, user: socket.socket, model_dir: Path) -> None:
        super().__init__(nosigint=True)
        self.link = wire.Link(user)
        self._user, self._model_dir = user, model_dir
        self._frames: Frames = []  # Those to show in place of the running stack.
        self._cause = ""
        self._has_terminal = False

    def inspect(self, frames: Frames, cause: str) -> None:
        self._frames, self._cause = frames, cause
        self.reset()
        self.interaction(frames[-1][0], None)

    def break_at(self, location: str) -> None:
        file, _, line = location.rpartition(":")
        self.reset()
        self.set_break(self.canonic(file), int(line))
        self.botframe = sys._getframe(1)
        self.set_continue()
        sys.settrace(self.trace_dispatch)

    def get_stack(self, f: Any, t: Any) -> tuple[Frames, int]:
        """From the handler down. The innermost frame of the model's own code is the current one."""
        frames = self._frames or list(traceback.walk_stack(f))[::-1]
        own = _own(frames, self._model_dir) or [0, len(frames) - 1]
        # After a step into a library, that is where the user wants to be.
        return frames[own[0] :], (own[-1] if self._frames else len(frames) - 1) - own[0]

    def interaction(self, frame: Any, tb: Any) -> None:
        frames = self._frames or list(traceback.walk_stack(frame))[::-1]
        self.link.send(STOPPED, self._cause, *describe_stack(_summary(frames), self._model_dir))
        self._take_terminal()
        super().interaction(frame, tb)
        sys.stdout.flush()
        if self.quitting and not self._frames:  # BdbQuit would pass for the handler's own exception.
            os._exit(0)
        self.link.send(RESUMED)

    def _take_terminal(self) -> None:
        for ours, theirs in enumerate(socket.recv_fds(self._user, 1, 2)[1]):
            os.dup2(theirs, ours)
            os.close(theirs)
        if not self._has_terminal:  # Piped commands that were read ahead must last to the next stop.
            self._has_terminal = True
            self.stdin = sys.stdin = open(0, closefd=False)  # noqa: SIM115
            self.stdout = sys.stdout = open(1, "w", 1, errors="backslashreplace", closefd=False)  # noqa: SIM115


def _file(frame: FrameType) -> str:
    return frame.f_code.co_filename


def _own(frames: Frames, model_dir: Path) -> list[int]:
    return [index for index, (frame, _) in enumerate(frames) if Path(_file(frame)).is_relative_to(model_dir)]


def _summary(frames: Frames) -> traceback.StackSummary:
    return traceback.StackSummary.extract(iter(frames))


def _awaiting(waiter: Any) -> Iterator[tuple[FrameType, int]]:
    """A suspended coroutine has no stack, but each says what it awaits."""
    while waiter is not None:
        if type(waiter).__name__ in ("async_generator_asend", "anext_awaitable"):
            waiter = gc.get_referents(waiter)[0]  # These have no attribute for their generator.
        elif frame := getattr(waiter, "cr_frame", None) or getattr(waiter, "ag_frame", None):
            yield frame, frame.f_lineno
            waiter = getattr(waiter, "cr_await", None) or getattr(waiter, "ag_await", None)
        else:
            return
