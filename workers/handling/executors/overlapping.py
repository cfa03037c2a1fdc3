"""Calls of an async handler overlap on one event loop, each with its own timeout."""

import asyncio
import inspect
import threading
import traceback
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from relight.models import current_caller
from workers import clock
from workers.failures import describe_stack
from workers.handling import diagnosis
from workers.handling.entry import Watched
from workers.handling.loop import close_event_loop, event_loop
from workers.handling.modes import MAX_ASYNC_CALLS
from workers.messages import Reply
from workers.outcome import ENDS_WORKER, Call, Fault, Interrupted, Outcome, Remedy

if TYPE_CHECKING:
    from workers.handling.handler import Handler, OpenCall

MAX_UNSTOPPED_CALLS = 32  # That timed out and ignored their cancellation. Then the worker is rebuilt.
# Timeouts one after another, with no sign of life between. Its engine has died, or its executor is full.
MAX_SILENT_ROUNDS = 3
CLEAN_UP_S = 1.0  # For cancelled tasks, when the worker ends.


class OverlappingExecutor:
    def __init__(self, handler: "Handler") -> None:
        self.handler = handler
        self.loop = event_loop()
        self.loop.set_default_executor(ThreadPoolExecutor(MAX_ASYNC_CALLS))
        self.running: set[_RunningCall] = set()
        self.stopped = False
        self.silent_rounds = 0
        self._round_ended = 0.0
        self._fault: Fault | None = None

    def serve(self, calls: Iterable[Call]) -> Fault | None:
        # Each call gets a copy of the feeder's context variables, which must be those that the load set.
        variables = copy_context()
        threading.Thread(target=variables.run, args=[self._feed, calls], name="feeder", daemon=True).start()
        if isinstance(entry := self.handler.entry, Watched):
            watching = self.loop.create_task(entry.watch())
            watching.add_done_callback(self._stop_for)
        self.loop.run_forever()
        if tasks := asyncio.all_tasks(self.loop):
            for task in tasks:
                task.cancel()
            self.loop.run_until_complete(asyncio.wait(tasks, timeout=CLEAN_UP_S))
        close_event_loop()
        return self._fault

    def stop(self, fault: Fault | None) -> None:
        if not self.stopped:
            self.stopped, self._fault = True, fault
            self.loop.stop()

    def remedy_for_timeout(self, received: float) -> Remedy:
        if received > self._round_ended:  # Calls that were in flight together count once.
            self.silent_rounds += 1
            self._round_ended = clock.now()
        unstopped = sum(call.answered for call in self.running)
        spoilt = unstopped >= MAX_UNSTOPPED_CALLS or self.silent_rounds >= MAX_SILENT_ROUNDS
        return Remedy.REPLACE if spoilt else Remedy.NONE

    def _stop_for(self, watching: asyncio.Task[Fault]) -> None:
        if not self.stopped:
            error = watching.exception()
            self.stop(
                replace(self.handler.diagnose(error), remedy=Remedy.REPLACE) if error else watching.result()
            )

    def _feed(self, calls: Iterable[Call]) -> None:
        try:
            for call in calls:
                self.loop.call_soon_threadsafe(self._start, call, clock.now())
            self.loop.call_soon_threadsafe(self.stop, None)
        except RuntimeError:  # A fault has closed the loop, and the pool answers for every call.
            pass

    def _start(self, call: Call, received: float) -> None:
        if not self.stopped:
            self.running.add(_RunningCall(self, call, received))


class _RunningCall:
    """One call, as a task on the loop. Its pieces pass through here, since each renews its timeout."""

    def __init__(self, executor: OverlappingExecutor, call: Call, received: float) -> None:
        self.answered = False
        self._executor = executor
        self._handler = executor.handler
        self._call = call
        self._open = executor.handler.open(call.requests, self)
        # The server's clock ran while the loop was busy, and it takes a late timeout for a blocked loop.
        self._received = self._last_piece = received
        self._timer = executor.loop.call_later(self._remaining_s(), self._check_time)
        self._task = executor.loop.create_task(self._run())

    def send(self, pieces: Mapping[int, Reply | Fault]) -> None:
        self._call.send(pieces)
        self._executor.silent_rounds = 0
        if set(pieces or range(len(self._call.requests))).difference(self.departed()):
            self._last_piece = clock.now()

    def departed(self) -> list[int]:
        return self._call.departed()

    async def _run(self) -> None:
        current_caller.set(self._open.caller)
        try:
            outcome = self._open.encode(await awaited_results(self._open))
        except Interrupted:
            self._executor.stop(None)
            return
        except asyncio.CancelledError as error:  # Ours, or the handler's own, which spoils no other call.
            cancelled = RuntimeError("the call was cancelled").with_traceback(error.__traceback__)
            outcome = Outcome(fault=self._handler.diagnose(cancelled))
        except BaseException as error:
            outcome = Outcome(fault=self._handler.diagnose(error))
        finally:
            self._executor.running.discard(self)
        if not self.answered:
            self._executor.silent_rounds = 0
        self._answer(outcome)

    def _answer(self, outcome: Outcome) -> None:
        if self.answered or self._executor.stopped:
            return
        self.answered = True
        self._timer.cancel()
        if outcome.fault is not None and outcome.fault.remedy in ENDS_WORKER:
            self._executor.stop(outcome.fault)
        else:
            self._call.finish(self._open.close(outcome))

    def _remaining_s(self) -> float:
        return self._last_piece + self._handler.spec.response_timeout_s - clock.now()

    def _check_time(self) -> None:
        if (remaining_s := self._remaining_s()) > 0:
            self._timer = self._executor.loop.call_later(remaining_s, self._check_time)
            return
        spec = self._handler.spec
        location, stack = describe_stack(list(_awaiting(self._task.get_coro())), spec.model_dir)
        remedy = self._executor.remedy_for_timeout(self._received)
        self._answer(Outcome(fault=diagnosis.from_timeout(spec, remedy, "no answer", location, stack)))
        self._task.cancel()


async def awaited_results(call: "OpenCall") -> Any:
    results = call.run(call.prepare())
    return await results if inspect.isawaitable(results) else results


def _awaiting(coroutine: Any) -> Iterator[traceback.FrameSummary]:
    """A suspended coroutine has no stack, but each says what it awaits."""
    while frame := getattr(coroutine, "cr_frame", None):
        yield traceback.FrameSummary(frame.f_code.co_filename, frame.f_lineno, frame.f_code.co_name)
        coroutine = coroutine.cr_await
