"""Async handlers, the handler's side: an event loop on which calls overlap, each with its own timeout."""

import asyncio
import copy
import inspect
import threading
import time
import traceback
from collections.abc import Iterator
from typing import Any

from workers.errors import TimedOut
from workers.failures import Failure, describe_stack
from workers.handling.handler import Handler, Interrupted
from workers.messages import Reply, Request
from workers.runners.base import ENDS_WORKER, Calls, Fault, Outcome, Remedy

MAX_UNSTOPPED_CALLS = 32  # That timed out and ignored their cancellation. Then the worker is rebuilt.
# Timeouts one after another, with no sign of life between. Its engine has died, or its executor is full.
MAX_SILENT_ROUNDS = 3
CLEAN_UP_S = 1.0  # For cancelled tasks, when the worker ends.


class AsyncHandler(Handler):
    loop: asyncio.AbstractEventLoop

    def load(self, threads: int) -> Outcome:
        # vLLM's handler keeps the loop that it finds in `initialize`, and expects requests to run on it.
        self.loop = asyncio.new_event_loop()
        asyncio.set_event_loop(self.loop)
        outcome = super().load(threads)
        if outcome.fault is not None:
            self.loop.close()
        return outcome

    def call(self, requests: list[Request]) -> Any:
        """For a warm-up sample or a check, which has the loop to itself."""
        results = super().call(requests)
        return self.loop.run_until_complete(results) if inspect.isawaitable(results) else results

    def overlap(self, calls: Calls, threads: int) -> Outcome:
        self._threads.apply(threads)
        dispatcher = _Dispatcher(self, calls)
        threading.Thread(target=dispatcher.feed, name="feeder", daemon=True).start()
        self.loop.run_forever()
        if tasks := asyncio.all_tasks(self.loop):
            for task in tasks:
                task.cancel()
            self.loop.run_until_complete(asyncio.wait(tasks, timeout=CLEAN_UP_S))
        self.loop.close()
        return Outcome(fault=dispatcher.fault)


class _Dispatcher:
    def __init__(self, handler: AsyncHandler, calls: Calls) -> None:
        self.handler = handler
        self.calls = calls
        self.fault: Fault | None = None
        self.stopped = False
        self.running: set[_Call] = set()
        self.silent_rounds = 0
        self._round_ended = 0.0

    def feed(self) -> None:
        loop = self.handler.loop
        try:
            while call := self.calls.receive():
                loop.call_soon_threadsafe(self._start, *call, time.perf_counter())
            loop.call_soon_threadsafe(self.stop, None)
        except RuntimeError:  # A fault has closed the loop, and the pool answers for every call.
            pass

    def stop(self, fault: Fault | None) -> None:
        if not self.stopped:
            self.stopped, self.fault = True, fault
            self.handler.loop.stop()

    def remedy_for_timeout(self, received: float) -> Remedy:
        if received > self._round_ended:  # Calls that were in flight together count once.
            self.silent_rounds += 1
            self._round_ended = time.perf_counter()
        unstopped = sum(call.answered for call in self.running)
        spoilt = unstopped >= MAX_UNSTOPPED_CALLS or self.silent_rounds >= MAX_SILENT_ROUNDS
        return Remedy.REPLACE if spoilt else Remedy.NONE

    def _start(self, key: int, request: Request, received: float) -> None:
        if not self.stopped:
            self.running.add(_Call(self, key, request, received))


class _Call:
    """One request. It is also its own channel, in which it is number 0."""

    def __init__(self, dispatcher: _Dispatcher, key: int, request: Request, received: float) -> None:
        self.answered = False
        self._dispatcher = dispatcher
        self._handler = handler = dispatcher.handler
        self._key = key
        self._context = copy.copy(handler.context)
        self._started = time.perf_counter()
        # The server's clock ran while the loop was busy, and it takes a late timeout for a blocked loop.
        self._received = self._last_piece = received
        self._timer = handler.loop.call_later(self._remaining_s(), self._check_time)
        self._task = handler.loop.create_task(self._run(request))

    def send(self, pieces: dict[int, Reply]) -> None:
        self._dispatcher.calls.send({self._key: pieces[0]})
        self._last_piece = time.perf_counter()
        self._dispatcher.silent_rounds = 0

    def departed(self) -> list[int]:
        return [0] if self.answered or self._key in self._dispatcher.calls.departed() else []

    async def _run(self, request: Request) -> None:
        handler = self._handler
        exchanges = handler.begin(self._context, [request], self)
        try:
            results = handler.entry.call([handler.row(request)], self._context)
            outcome = handler.outcome(exchanges, await results if inspect.isawaitable(results) else results)
        except Interrupted:
            self._dispatcher.stop(None)
            return
        except asyncio.CancelledError as error:  # Ours, or the handler's own, which spoils no other call.
            cancelled = RuntimeError("the call was cancelled").with_traceback(error.__traceback__)
            outcome = Outcome(fault=handler.fault(cancelled))
        except BaseException as error:
            outcome = Outcome(fault=handler.fault(error))
        finally:
            self._dispatcher.running.discard(self)
        if not self.answered:
            self._dispatcher.silent_rounds = 0
        self._answer(outcome)

    def _answer(self, outcome: Outcome) -> None:
        if self.answered or self._dispatcher.stopped:
            return
        self.answered = True
        self._timer.cancel()
        if outcome.fault is not None and outcome.fault.remedy in ENDS_WORKER:
            self._dispatcher.stop(outcome.fault)
        else:
            self._dispatcher.calls.finish(self._key, self._handler.end(self._context, outcome, self._started))

    def _remaining_s(self) -> float:
        return self._last_piece + self._handler.spec.response_timeout_s - time.perf_counter()

    def _check_time(self) -> None:
        spec = self._handler.spec
        if (remaining_s := self._remaining_s()) > 0:
            self._timer = self._handler.loop.call_later(remaining_s, self._check_time)
            return
        limit = f"responseTimeout ({spec.response_timeout_s:g} s)"
        location, stack = describe_stack(list(_awaiting(self._task.get_coro())), spec.model_dir)
        failure = Failure(
            kind="timeout",
            type="Timeout",
            message=f"no answer within {limit}",
            location=location,
            traceback=stack,
        )
        remedy = self._dispatcher.remedy_for_timeout(self._received)
        message = f"Model {spec.label} did not answer within its {limit}"
        self._answer(Outcome(fault=Fault(remedy, message, failure, TimedOut.status)))
        self._task.cancel()


def _awaiting(coroutine: Any) -> Iterator[traceback.FrameSummary]:
    """A suspended coroutine has no stack, but each says what it awaits."""
    while frame := getattr(coroutine, "cr_frame", None):
        yield traceback.FrameSummary(frame.f_code.co_filename, frame.f_lineno, frame.f_code.co_name)
        coroutine = coroutine.cr_await
