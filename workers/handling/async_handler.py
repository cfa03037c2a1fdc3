"""Async handlers, the handler's side: an event loop on which calls overlap, each with its own timeout."""

import asyncio
import copy
import functools
import inspect
import threading
import time
import traceback
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import ContextVar
from typing import Any

from ts.context import Context
from workers.errors import TimedOut
from workers.failures import Failure, describe_stack
from workers.handling import plain
from workers.handling.handler import Handler
from workers.messages import Reply, Request
from workers.outcome import ENDS_WORKER, MAX_ASYNC_CALLS, Call, Fault, Interrupted, Outcome, Remedy

MAX_UNSTOPPED_CALLS = 32  # That timed out and ignored their cancellation. Then the worker is rebuilt.
# Timeouts one after another, with no sign of life between. Its engine has died, or its executor is full.
MAX_SILENT_ROUNDS = 3
CLEAN_UP_S = 1.0  # For cancelled tasks, when the worker ends.


# The coroutines that a call's envelope has handed to the loop, so that they end with the call.
_handed_over: ContextVar[list[Future[Any]]] = ContextVar("handed_over")


class AsyncHandler(Handler):
    """Awaits the handler if its settings or its load say that it is async, and otherwise just calls it."""

    @functools.cached_property
    def loop(self) -> asyncio.AbstractEventLoop:
        loop = plain.event_loop()
        loop.set_default_executor(ThreadPoolExecutor(MAX_ASYNC_CALLS))
        return loop

    def load(self, threads: int) -> Outcome:
        # vLLM's handler keeps the loop that it finds in `initialize`, and expects requests to run on it.
        loop = self.loop if self.spec.async_handler else None
        outcome = super().load(threads)
        if loop is not None and outcome.fault is not None:
            loop.close()
        if outcome.fault is None and (loop is not None or (outcome.pace and outcome.pace.depth)):
            self._begin_run, self.entry.run = self.entry.run, self._run_to_the_end
        return outcome

    def _run_to_the_end(self, items: Any, context: Context) -> Any:
        """For the callers that cannot await."""
        running = self._run_async(items, context)
        if not self.loop.is_running():  # A warm-up sample or a check has the loop to itself.
            return self.loop.run_until_complete(running)
        future = asyncio.run_coroutine_threadsafe(running, self.loop)
        _handed_over.get().append(future)
        return future.result()

    async def _run_async(self, items: Any, context: Context) -> Any:
        results = self._begin_run(items, context)
        return await results if inspect.isawaitable(results) else results

    async def call_async(self, requests: list[Request], context: Context) -> Any:
        if not self.needs_envelopes(requests):
            items = list(map(self.entry.decode, requests))
            context.begin_stage("predict")
            results = await self._run_async(items, context)
            context.begin_stage("encode")
            return results
        # Envelopes are not async, so they wait in a thread while the loop runs the handler.
        _handed_over.set(futures := list[Future[Any]]())
        try:
            return await asyncio.to_thread(self.call, requests, context)
        finally:
            for future in futures:
                future.cancel()

    def serve(self, calls: Iterable[Call], threads: int) -> Outcome:
        self._threads.apply(threads)
        dispatcher = _Dispatcher(self)
        threading.Thread(target=dispatcher.feed, args=[calls], name="feeder", daemon=True).start()
        self.loop.run_forever()
        if tasks := asyncio.all_tasks(self.loop):
            for task in tasks:
                task.cancel()
            self.loop.run_until_complete(asyncio.wait(tasks, timeout=CLEAN_UP_S))
        self.loop.close()
        return Outcome(fault=dispatcher.fault)


class _Dispatcher:
    def __init__(self, handler: AsyncHandler) -> None:
        self.handler = handler
        self._loop = handler.loop  # It belongs to this thread, so the feeder must not be the first to ask.
        self.fault: Fault | None = None
        self.stopped = False
        self.running: set[_Running] = set()
        self.silent_rounds = 0
        self._round_ended = 0.0

    def feed(self, calls: Iterable[Call]) -> None:
        loop = self._loop
        try:
            for call in calls:
                loop.call_soon_threadsafe(self._start, call, time.perf_counter())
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

    def _start(self, call: Call, received: float) -> None:
        if not self.stopped:
            self.running.add(_Running(self, call, received))


class _Running:
    """One call, as a task on the loop. It is also that call's channel."""

    def __init__(self, dispatcher: _Dispatcher, call: Call, received: float) -> None:
        self.answered = False
        self._dispatcher = dispatcher
        self._handler = handler = dispatcher.handler
        self._call = call
        self._context = copy.copy(handler.context)
        self._started = time.perf_counter()
        # The server's clock ran while the loop was busy, and it takes a late timeout for a blocked loop.
        self._received = self._last_piece = received
        self._timer = handler.loop.call_later(self._remaining_s(), self._check_time)
        self._task = handler.loop.create_task(self._run(call.requests))

    def send(self, pieces: Mapping[int, Reply | Fault]) -> None:
        self._call.send(pieces)
        self._dispatcher.silent_rounds = 0
        if set(pieces or range(len(self._call.requests))).difference(self.departed()):
            self._last_piece = time.perf_counter()

    def departed(self) -> list[int]:
        return list(range(len(self._call.requests))) if self.answered else self._call.departed()

    async def _run(self, requests: list[Request]) -> None:
        handler = self._handler
        exchanges = handler.begin(self._context, requests, self)
        try:
            outcome = handler.outcome(exchanges, await handler.call_async(requests, self._context))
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
            self._call.finish(self._handler.end(self._context, outcome, self._started))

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
