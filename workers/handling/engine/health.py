"""Whether an engine is ready, and whether it has frozen since.

Time is counted in rounds of the event loop, so neither a pause nor a slow client counts against the engine.
"""

import asyncio
import contextlib
from collections.abc import Iterator

import psutil

from workers.errors import TimedOut
from workers.failures import Failure
from workers.handling.engine import MODELS
from workers.handling.engine.client import Client
from workers.handling.engine.process import EngineProcess
from workers.handling.executors.overlapping import MAX_SILENT_ROUNDS
from workers.outcome import Fault, Remedy

ROUND_S = 0.5
UNHEALTHY_S = 10.0  # How long its health check may fail, unless `response_timeout` is less.
STOPPED_S = 2.0  # How long one of its processes may be stopped. A profiler stops it for a moment.
MAX_START_POLL_S = 0.2


class Health:
    def __init__(self, engine: EngineProcess, client: Client, response_timeout_s: float) -> None:
        self._engine, self._client = engine, client
        self._response_timeout_s = response_timeout_s
        self._route = "health"
        self._requests = 0  # Those that the engine has in hand.
        self._problem = ""  # With the last check.
        self._may_be_busy = False  # It has had a request since it last passed a check with none in hand.
        self._unhealthy_s = self._unanswered_s = self._stopped_s = 0.0

    @contextlib.contextmanager
    def counting_request(self) -> Iterator[None]:
        self._requests, self._may_be_busy = self._requests + 1, True
        try:
            yield
        finally:
            self._requests -= 1

    def note_answer(self) -> None:
        """Some of a reply has come."""
        self._unhealthy_s = self._unanswered_s = 0.0

    async def wait_ready(self) -> Fault | None:
        """The pool keeps the time."""
        checking = asyncio.create_task(self._check_until_passed())
        self._engine.death.add_done_callback(lambda _: checking.cancel())
        await asyncio.wait([checking])
        return self._engine.death.result() if self._engine.death.done() else checking.result()

    async def watch(self) -> Fault:
        """Return once the engine has died or frozen."""
        death, family, check = self._engine.death, self._engine.family(), asyncio.create_task(self._check())
        while not (await asyncio.wait([death], timeout=ROUND_S))[0]:
            self._unhealthy_s += ROUND_S
            self._unanswered_s += ROUND_S if self._requests else 0
            self._stopped_s = self._stopped_s + ROUND_S if any(map(_is_stopped, family)) else 0
            if check.done():
                if check.result():
                    self._unhealthy_s, self._may_be_busy = 0, bool(self._requests)
                check = asyncio.create_task(self._check())
            else:
                self._problem = ""
            if why := self._why_frozen():
                failure = Failure(kind="timeout", type="Frozen", message=f"the engine {why}")
                return Fault(Remedy.REPLACE, "Worker died: the engine froze", failure, TimedOut.status)
        return death.result()

    def _why_frozen(self) -> str:
        if self._stopped_s >= STOPPED_S:
            return "has a process that a signal has stopped"
        limit_s = self._response_timeout_s
        if self._unanswered_s > MAX_SILENT_ROUNDS * limit_s:  # Its clients may leave before they time out.
            return f"had requests for {MAX_SILENT_ROUNDS * limit_s:g} s, and answered none"
        # A server with one thread answers no check while it generates.
        if self._problem or not self._may_be_busy:
            limit_s = min(limit_s, UNHEALTHY_S)
        if self._unhealthy_s > limit_s + ROUND_S:
            return f"passed no health check for {limit_s:g} s: {self._problem or 'it does not answer'}"
        return ""

    async def _check_until_passed(self) -> None:
        delay_s = 0.01
        while not await self._check():
            await asyncio.sleep(delay_s := min(1.2 * delay_s, MAX_START_POLL_S))

    async def _check(self) -> bool:
        try:
            async with self._client.ask(self._route, None, []) as response:
                while await response.read():  # Some servers log an error if we hang up on them.
                    pass
        except OSError as error:
            self._problem = str(error)
            return False
        self._problem = "" if response.status == 200 else f"GET /{self._route} gave status {response.status}"
        if response.status in (404, 405, 501):  # Most engines have /health, but OpenAI's API does not.
            self._route = MODELS
        return not self._problem


def _is_stopped(process: psutil.Process) -> bool:
    with contextlib.suppress(psutil.Error):
        return process.status() == psutil.STATUS_STOPPED
    return False
