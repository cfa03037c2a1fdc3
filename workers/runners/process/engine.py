"""A worker whose child runs another engine's server. Whatever ends it comes with the engine's last output."""

import contextlib
import os
import secrets
import socket
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import replace

import psutil

from workers import logs
from workers.failures import clip
from workers.messages import Request
from workers.outcome import ENDS_WORKER, Call, Channel, Fault, Outcome
from workers.runners.process.child import Setup
from workers.runners.process.launch import Launcher, visible_gpus
from workers.runners.process.output import OutputLog
from workers.runners.process.parent import ProcessRunner

KEPT_LINES = 30
MAX_KEPT_CHARS = 500  # Of each.
STOP_S = 1.5  # For an engine that is no longer needed, between SIGTERM and SIGKILL.
_THREAD_VARIABLES = ("LLAMA_ARG_THREADS", "OMP_NUM_THREADS")


class EngineRunner:
    killable, shares_gil = True, False

    def __init__(
        self,
        setup: Setup,
        launcher: Launcher,
        tags: logs.Tags,
        on_death: Callable[[], None],
        on_connection: Callable[[socket.socket], None],
        threads: int,
    ) -> None:
        assert setup.spec.command is not None
        key = secrets.token_hex(24)
        command = replace(setup.spec.command, key=key, inherited=_environment(setup, threads))
        setup = replace(setup, spec=replace(setup.spec, command=command))
        self._child = ProcessRunner(setup, launcher, tags, on_death, on_connection, grace_s=STOP_S)
        self._child.output = self._output = _EngineOutput(tags, key)
        self._engine_pid, self._reason = 0, command.reason

    @property
    def pid(self) -> int:
        """The engine's own, once it is ready."""
        return self._engine_pid or self._child.pid

    @property
    def pids(self) -> list[int]:
        return self._child.pids

    @property
    def death(self) -> Fault | None:
        return self._child.death and self._explained(self._child.death)

    @property
    def asked_to_leave(self) -> bool:
        return self._child.asked_to_leave

    def start(self) -> Fault | None:
        return self._child.start()

    def load(self, threads: int) -> Outcome:
        outcome = self._child.load(threads)
        with contextlib.suppress(psutil.Error, ValueError):  # It has died, which is reported.
            (keeper,) = psutil.Process(self._child.pid).children()
            self._engine_pid = min(keeper.children(), key=lambda each: (each.create_time(), each.pid)).pid
        if (fault := self._ended_by(outcome.fault)) and fault.failure and self._reason:
            message = f"{fault.failure.message}. {self._reason}"
            fault = replace(fault, failure=replace(fault.failure, message=message))
        return replace(outcome, fault=fault)

    def run(self, requests: list[Request], channel: Channel, threads: int) -> Outcome:
        outcome = self._child.run(requests, channel, threads)
        return replace(outcome, fault=self._ended_by(outcome.fault))

    def serve(self, calls: Iterable[Call], threads: int) -> Fault | None:
        return self._ended_by(self._child.serve(calls, threads))

    def interrupt(self, report: Callable[[str, str], None]) -> None:
        self._child.interrupt(lambda location, stack: report("", self._output.tail()))

    def close(self) -> None:
        self._child.close()

    def _ended_by(self, fault: Fault | None) -> Fault | None:
        """Kill it now, so that its output is complete and its memory is free for the next."""
        if fault is None or fault.remedy not in ENDS_WORKER:
            return fault
        self._child.kill()
        self._child.wait_for_death()
        return self._explained(fault)

    def _explained(self, fault: Fault) -> Fault:
        """The child's stack would show only that it was waiting."""
        if not (fault.failure and (lines := self._output.last_lines)):
            return fault
        message = f"{fault.failure.message}; its last output was {lines[-1]!r}"
        failure = replace(fault.failure, message=message, location="", traceback=self._output.tail())
        return replace(fault, failure=failure)


class _EngineOutput(OutputLog):
    """Hides the engine's key, and keeps its last lines."""

    def __init__(self, tags: logs.Tags, key: str) -> None:
        super().__init__(tags)
        self.last_lines: deque[str] = deque(maxlen=KEPT_LINES)
        self._key = key

    def tail(self) -> str:
        return clip("".join(f"{line}\n" for line in ["The engine's last output:", *self.last_lines.copy()]))

    def _emit(self, level: int, text: str, tags: logs.Tags) -> None:
        text = text.replace(self._key, "{key}")
        self.last_lines.append(text[:MAX_KEPT_CHARS])
        super()._emit(level, text, tags)


def _environment(setup: Setup, threads: int) -> dict[str, str]:
    """An engine takes every core and GPU that it sees, so it is told of the worker's share."""
    environment = {"VLLM_NO_USAGE_STATS": "1"} | setup.environment
    if threads < (psutil.cpu_count(logical=False) or os.cpu_count() or 1):
        environment = dict.fromkeys(_THREAD_VARIABLES, str(threads)) | environment
    if setup.device.startswith("cuda") and setup.spec.parallel_level <= 1:
        environment["CUDA_VISIBLE_DEVICES"] = visible_gpus(environment, setup.device)
    if search := list(map(os.fspath, setup.spec.site_dirs)):
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, [environment.get("PYTHONPATH"), *search]))
    return environment
