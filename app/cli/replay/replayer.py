"""One model in a child of our own, with the models that it calls. No server's state is written."""

import contextlib
import socket
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import anyio
from anyio import from_thread, to_thread

from app.cli.replay.case import NotTried
from app.cli.replay.debugging import Debugging
from app.cli.replay.sending import Result, send_batch
from app.cli.replay.target import Choices, Target
from app.config.settings import ModelSettings
from app.failures.kept import Kept
from app.metrics.collector import Metrics
from app.registry.registry import Registry
from app.registry.resolve import resolve, with_requirements
from app.registry.saved import Saved
from app.server import manager_options
from app.service.calls import Calls, ModelCall
from app.service.predictions import Predictions
from app.sources.opener import Opener
from workers.errors import InvalidModel, ServingError
from workers.failures import LoadFailed
from workers.manager import PoolManager
from workers.messages import Reply, Request
from workers.pools.pool import Pool
from workers.scheduling.worker import Worker
from workers.spec import ModelSpec

FindModels = Callable[[str], list[ModelSettings]]  # The versions of a model that the handler calls.


class Replayer:
    """Usable inside `running()`. Its methods raise NotTried."""

    spec: ModelSpec

    def __init__(self, target: Target, choices: Choices, state_dir: Path, find_models: FindModels) -> None:
        self.device = ""  # Of the last worker that loaded.
        self.notes: list[str] = []
        self._declared, self._settings = target.declared, target.settings(state_dir)
        self._choices, self._find_models = choices, find_models
        settings = self._settings.model_copy(update={"model_store": None})  # A registry tidies its store.
        metrics = Metrics(settings)
        # With no crash monitor: a replay must not change where a server places the model.
        self._manager = PoolManager(manager_options(settings), metrics)
        self._registry = Registry(settings, self._manager)
        self._calls = _Calls(Predictions(self._registry, metrics), self._manager, settings.max_request_size)
        self._calls.missing = set()
        self._pool: Pool | None = None

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """An error that leaves the block comes out in an exception group."""
        async with self._registry.running(), self._calls.running():
            self._opener = Opener(
                settings=self._settings,
                scratch=self._registry.scratch,
                checkpoint=from_thread.check_cancelled,
            )
            with contextlib.ExitStack() as files:
                files.callback(self._opener.close, for_good=False)
                async with self._manager.running(), anyio.create_task_group() as tasks:
                    tasks.start_soon(self._calls.watch)
                    await self._registry.load_at_startup(Saved.nothing())
                    yield
                    tasks.cancel_scope.cancel()

    async def open(self) -> None:
        """Raises ServingError if the model's own files cannot be opened."""
        declared = self._declared.model_copy(update={"isolation": "process"})
        resolved = await to_thread.run_sync(resolve, declared, self._opener)
        resolved = await to_thread.run_sync(with_requirements, resolved, self._opener)
        self.spec = replace(
            resolved.spec,
            refuse_when_busy=False,
            lazy=False,
            idle_timeout_s=0,
            autoscale=False,
            recycle_after_requests=0,
            recycle_above_mb=0,
        )
        await self._add_called(self._choices.called)

    async def run(self, kept: Kept, *, debug: bool = False) -> Result:
        """With no requests, it only loads the model."""
        given = dict(self._choices.headers)
        requests = [
            replace(each, headers=[*(h for h in each.headers if h[0] not in given), *self._choices.headers])
            for each in kept.requests
        ]
        result = await (self._debug(requests) if debug else self._run(requests, None))
        # A handler that checks a key has turned it away before it could reach the fault.
        if result.passed and kept.removed and any(each.status in (401, 403) for each in result.replies):
            raise NotTried(
                f"The handler refused it without its credentials ({', '.join(kept.removed)}), "
                "which are never kept. Give your own with --header 'NAME: VALUE'"
            )
        return result

    async def _debug(self, requests: Sequence[Request]) -> Result:
        result = await self._run(requests, first := Debugging(self.spec))
        if (failure := result.failure) is None or first.stopped:
            return result
        # A crash leaves no process to look at, and native code lets no debugger in.
        if failure.location:
            await self._run(requests, second := Debugging(self.spec, before=failure))
        if not (failure.location and second.stopped):
            why = "it did not reach that line again" if failure.location else "it has no line of Python"
            self.notes.append(f"The debugger did not stop, since {why}")
        return result

    async def _run(self, requests: Sequence[Request], debugging: Debugging | None) -> Result:
        """Which models it calls shows only as it runs. They are then loaded, and it starts afresh."""
        self._calls.debugging, result = debugging, Result()

        async def watch(debugging: Debugging) -> None:
            await debugging.watch()
            tasks.cancel_scope.cancel()

        async with anyio.create_task_group() as tasks:
            if debugging:
                tasks.start_soon(watch, debugging)
            result = await self._try(debugging.spec if debugging else self.spec, requests)
            if not (debugging and debugging.is_hanging):
                tasks.cancel_scope.cancel()
        missing, self._calls.missing = self._calls.missing, set()
        if debugging or missing or self.spec.sequence_batching:  # A sequence would keep its place.
            await self._unload()
        for name in sorted(missing):
            if not (found := await to_thread.run_sync(self._find_models, name)):
                raise NotTried(f"It calls the model {name}. Say where that is: --with {name}=PATH")
            await self._add_called(found)
        if missing:
            return await self._run(requests, debugging and debugging.afresh())
        return Result(failure=debugging.hang) if debugging and debugging.hang else result

    async def _try(self, spec: ModelSpec, requests: Sequence[Request]) -> Result:
        pool = self._pool = self._pool or await self._new_pool(spec)
        try:
            await pool.wait_settled()
        except LoadFailed as error:
            pool.scale(0, 0)  # Or it would try again and again.
            return Result(failure=error.failure)
        if not pool.workers:
            return Result(failure=pool.failures[-1])
        self.device = pool.workers[-1].device
        if len(requests) > (size := pool.workers[-1].call_size) and not pool.workers[-1].in_flight.mode.depth:
            self.notes.append(
                f"Its {len(requests)} requests went in batches of {size}, which this code takes"
            )
        try:
            return await send_batch(pool, requests)
        except ServingError as error:
            raise NotTried(error.message) from None

    async def _new_pool(self, spec: ModelSpec) -> Pool:
        add = partial(self._manager.add, before_load=partial(self._opener.restore, thorough=True))
        try:
            pool = await add(spec)
        except InvalidModel as error:
            if spec.device in ("auto", "cpu"):
                raise NotTried(error.message) from None
            self.notes.append(f"It asks for {spec.device}, which is not here")
            self.spec = replace(self.spec, device="auto")
            return await self._new_pool(replace(spec, device="auto"))
        pool.scale(1, 1)
        return pool

    async def _unload(self) -> None:
        if (pool := self._pool) is not None:
            self._pool = None
            await self._manager.remove(pool, 0)

    async def _add_called(self, models: Sequence[ModelSettings]) -> None:
        alone = {"isolation": "process", "lazy": False, "min_workers": 1, "max_workers": 1}
        for declared in models:
            try:
                model = await self._registry.register(declared.model_copy(update=alone), from_api=False)
            except ServingError as error:
                raise NotTried(f"A model that it calls cannot be loaded: {error.message}") from None
            self._calls.loaded |= {model.name}
            self.notes.append(
                f"The model {model.spec.label} is loaded for its calls, from {model.public_url}"
            )


class _Calls(Calls):
    """It notes the calls to models that are not loaded, and hands the debugger's connection over."""

    debugging: Debugging | None = None
    loaded: frozenset[str] = frozenset()
    missing: set[str]

    async def _serve(self, sock: socket.socket, worker: Worker) -> None:
        if self.debugging and self.debugging.takes(worker):
            await self.debugging.attend(sock)
        else:
            await super()._serve(sock, worker)

    def replies(self, call: ModelCall) -> AsyncGenerator[Reply, None]:
        if call.name not in self.loaded and call.name != call.worker.spec.name:
            self.missing.add(call.name)
            call.worker.interrupt()  # It would fail for our lack, and the debugger would stop there.
        return super().replies(call)
