"""Gives a worker one torch thread while it is flooded with calls that more threads do not speed up.

torch's other threads spin for some milliseconds after each operation. Beside a tiny model they never rest,
and they take the cores that the event loop needs.
"""

import math
import os
import sys
import time

from workers.spec import ModelSpec

BRIEF_S = 0.002  # A model whose mean call is longer is never tried on one thread.
SAMPLE_CALLS = 128
PAUSE_S = 0.1  # A call after this much idleness is no part of a flood, and gets every thread.
NOISE = 1.15  # A tiny model takes the same time on one thread as on many, give or take this factor.
SLACK_S = 0.02  # How far the calls on one thread may fall behind that, since any call can be unlucky.
WAIT_FACTOR = 50  # After a failed trial, the model works this many times as long as it fell behind.


class Trial:
    """Decides from the calls' times whether one thread will do. It reads no clock."""

    def __init__(self) -> None:
        self.one_thread = False
        self._calls = 0  # It is negative while a failed trial is being made up for.
        self._idle_s = self._wall_s = self._cpu_s = 0.0
        self._usual_s = self._behind_s = 0.0

    def record(self, idle_s: float, wall_s: float, cpu_s: float) -> None:
        """`idle_s` came before the call. CPU time compares calls, since it leaves out waits for a core."""
        if self.one_thread:
            self._judge(cpu_s)
        else:
            self._sample(idle_s, wall_s, cpu_s)

    def _judge(self, cpu_s: float) -> None:
        self._behind_s = max(self._behind_s + cpu_s - self._usual_s * NOISE, 0.0)
        if self._behind_s > SLACK_S:
            self.one_thread = False
            self._calls = -math.ceil(WAIT_FACTOR * self._behind_s / self._usual_s)

    def _sample(self, idle_s: float, wall_s: float, cpu_s: float) -> None:
        self._calls += 1
        if self._calls > 0:
            self._idle_s += idle_s
            self._wall_s += wall_s
            self._cpu_s += cpu_s
        if self._calls == SAMPLE_CALLS:
            self._usual_s = self._cpu_s / SAMPLE_CALLS
            # A worker that is busy most of the time is what limits the server, so it keeps its threads.
            self.one_thread = self._usual_s > 0 and self._wall_s < min(self._idle_s, SAMPLE_CALLS * BRIEF_S)
            self._calls = 0
            self._idle_s = self._wall_s = self._cpu_s = self._behind_s = 0.0


class BriefCalls:
    """Call `begin` and `end` around each call, in the thread that makes it."""

    def __init__(self, spec: ModelSpec, device: str, *, own_process: bool) -> None:
        count_is_chosen = spec.torch_threads or "OMP_NUM_THREADS" in os.environ
        may_vary = spec.optimize != "off" and not count_is_chosen and not spec.ranks
        self._applies = may_vary and own_process and device == "cpu"
        self._trial = Trial()
        self._ended, self._idle_s = -math.inf, 0.0
        self._cpu_started: float | None = None  # None unless the call is part of a flood.

    def begin(self, share: int) -> int:
        """The number of threads for this call."""
        self._cpu_started = None
        if share == 1 or not self._applies or not _count_is_free_to_change():
            return share
        self._idle_s = time.monotonic() - self._ended
        if self._idle_s > PAUSE_S:
            return share
        self._cpu_started = self._cpu_s()
        return 1 if self._trial.one_thread else share

    def end(self, wall_s: float) -> None:
        self._ended = time.monotonic()
        if self._cpu_started is not None:
            self._trial.record(self._idle_s, wall_s, self._cpu_s() - self._cpu_started)

    def _cpu_s(self) -> float:
        """The handler's own threads count against one thread, and torch's spinning ones never count."""
        return time.process_time() if self._trial.one_thread else time.thread_time()


def _count_is_free_to_change() -> bool:
    """`torch.compile` and OpenVINO would compile the model again for another count."""
    return "torch" in sys.modules and "torch._dynamo" not in sys.modules and "openvino" not in sys.modules
