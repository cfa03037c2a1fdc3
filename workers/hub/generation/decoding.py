"""The requests that are generating, and the loop that advances them all a token at a time."""

import asyncio
import concurrent.futures
import contextlib
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol, TypeVar

import torch

from workers.hub import FinishReason
from workers.hub.generation.sampling import Prompt
from workers.hub.generation.text import NewText
from workers.hub.task import refusal

# A new call needs this many iterations of the event loop to start, and a step would delay each of them.
_ITERATIONS_BETWEEN_STEPS = 4
_PROGRESS_EVERY_S = 0.25
_BRIEF_S = 0.01

T = TypeVar("T")


class Capacity(NamedTuple):
    requests: int  # How many generate at once.
    context_tokens: int  # The most in one request, prompt included.
    cache_tokens: int | None  # The most in all of them together. None suits the device.


Step = list[tuple[Prompt, int]]


def current_device(device: torch.device) -> contextlib.AbstractContextManager[object]:
    """Every thread starts on the first GPU, and the library keeps its memory pool on the current one."""
    return torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext()


class Backend(Protocol):
    """Runs the model. It knows nothing of text, and goes on past a token that ends one."""

    gather_s: float  # How long an idle backend waits for more prompts after the first.
    most_scored_tokens: float  # In a prompt that asks for its own logprobs.

    def add(self, prompt: Prompt) -> None: ...

    def remove(self, prompt: Prompt) -> None: ...

    def step(self) -> Step:
        """Run one forward pass, and return the new tokens."""

    def clear(self) -> None:
        """Forget every prompt, after a step has raised."""


@dataclass(eq=False)
class Completion:
    prompt: Prompt
    text: NewText
    end_tokens: Collection[int]
    abandoned: Callable[[], bool]
    new_tokens: int = 0
    finish_reason: FinishReason | None = None
    ended: bool = False
    was_cut: bool = True  # Whether anything but an end token ended it.
    _unread: str = ""
    _error: BaseException | None = None
    _changed: asyncio.Event = field(default_factory=asyncio.Event)

    async def read(self) -> str:
        """Wait for more text, the end, or a sign that the model is at work. Raises what the model raised."""
        if not self.ended:
            await self._changed.wait()
        self._changed.clear()
        if self._error is not None:
            raise self._error
        text, self._unread = self._unread, ""
        return text

    def add(self, token: int) -> None:
        is_end = token in self.end_tokens
        self.new_tokens += 1
        self._unread += "" if is_end else self.text.add(token)
        if is_end or self.text.stopped_at or self.new_tokens >= self.prompt.max_new_tokens:
            self._unread += self.text.rest(token if is_end else None)
            self.was_cut, constraint = not is_end or bool(self.text.stopped_at), self.prompt.constraint
            # Under a grammar "stop" promises a valid reply, and one that a stop string has cut is not.
            is_whole = not self.was_cut or (self.text.stopped_at and not constraint)
            self.finish_reason = "stop" if is_whole else "length"
            error = is_end and constraint and constraint.error
            self.end(refusal(f"The reply could not be kept to its schema: {error}") if error else None)
        elif self._unread:
            self.wake()

    def wake(self) -> None:
        self._changed.set()

    def end(self, error: BaseException | None = None) -> None:
        self.ended, self._error = True, self._error or error
        self.wake()


class Decoder:
    """Steps run on the worker's own event loop, so the watchdog catches a step that hangs."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._running: dict[Prompt, Completion] = {}
        self._task: asyncio.Task[None] | None = None
        self._reported = 0.0
        self._aside: list[concurrent.futures.Future[Any]] = []  # Work that is going on beside the steps.

    def start(self, completion: Completion) -> None:
        self._backend.add(completion.prompt)
        self._running[completion.prompt] = completion
        if self._task is None or self._task.done():
            self._task = asyncio.create_task(self._run())

    async def aside(self, work: Callable[[], T]) -> T:
        """Run work in a thread, since it may be slow. It must let go of the GIL.

        Most is over within a moment. The steps wait that long, or its request would miss several of them.
        """
        outcome: concurrent.futures.Future[T] = concurrent.futures.Future()
        outcome.set_running_or_notify_cancel()

        def run() -> None:
            try:
                outcome.set_result(work())
            except BaseException as error:
                outcome.set_exception(error)

        asyncio.get_running_loop().run_in_executor(None, run)
        if concurrent.futures.wait([outcome], _BRIEF_S).done:
            return outcome.result()
        self._aside.append(outcome)
        return await asyncio.wrap_future(outcome)

    async def _run(self) -> None:
        try:
            await asyncio.sleep(self._backend.gather_s)
            while self._running:
                for _ in range(_ITERATIONS_BETWEEN_STEPS):
                    await asyncio.sleep(0)
                self._drop_the_finished()
                for prompt, token in self._step() if self._running else ():
                    self._running[prompt].add(token)
                self._report_progress()
        except BaseException as error:  # Each call raises it, and its worker judges it as any handler's.
            failed, self._running = self._running, {}
            for completion in failed.values():
                if not completion.ended:
                    completion.end(error)
            self._backend.clear()

    def _step(self) -> Step:
        """A step leaves a core for each piece of work aside.

        torch's threads wait for each other hundreds of times, so one that shared a core would stall them all.
        """
        self._aside = [each for each in self._aside if not each.done()]
        if not self._aside:
            return self._backend.step()
        threads = torch.get_num_threads()
        torch.set_num_threads(max(1, threads - len(self._aside)))
        try:
            return self._backend.step()
        finally:
            torch.set_num_threads(threads)

    def _report_progress(self) -> None:
        """Tell even the calls that got no text, such as those that wait for room in the cache."""
        if time.monotonic() - self._reported >= _PROGRESS_EVERY_S:
            self._reported = time.monotonic()
            for completion in self._running.values():
                completion.wake()

    def _drop_the_finished(self) -> None:
        for prompt, completion in list(self._running.items()):
            if not completion.ended and completion.abandoned():
                completion.end()
            if completion.ended:
                del self._running[prompt]
                self._backend.remove(prompt)
