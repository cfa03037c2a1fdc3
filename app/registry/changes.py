"""Every change to the models: registering, scaling, reloading and removing them."""

import contextlib
import functools
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from concurrent.futures import Future
from typing import Any, TypeVar

import anyio
from anyio import from_thread, to_thread
from anyio.abc import TaskGroup

from app.config.options import ELASTIC_OPTIONS
from app.config.settings import DefaultChoice, ModelSettings, Settings, TorchServeSettings
from app.registry import lazy, limits, traffic
from app.registry.catalog import Catalog
from app.registry.errors import Conflict
from app.registry.model import Model
from app.registry.resolve import Resolved, resolve, with_requirements
from app.sources.opener import Opener, target_of
from app.sources.scratch import Scratch
from app.sources.store import sweep_copies
from workers.errors import ServingError, Unavailable
from workers.manager import PoolManager
from workers.pools.pool import Status

log = logging.getLogger("relight.registry")

T = TypeVar("T")


class Changes(Catalog):
    """Event loop only. A change that has begun is finished or undone, even if its caller is cancelled."""

    scratch: Scratch
    _changes: TaskGroup

    def __init__(self, settings: Settings, manager: PoolManager) -> None:
        super().__init__()
        self.settings = settings
        self.manager = manager
        self._like_torchserve = isinstance(settings, TorchServeSettings)
        self.on_change: Callable[[], None] = lambda: None
        self.startup_errors: dict[str, str] = {}  # By name, until it is registered or unregistered.
        self.unopened: dict[str, list[ModelSettings]] = {}  # Those of them that a snapshot held.
        self.choices: dict[str, DefaultChoice] = {}  # By name. Set it before start-up.
        self.warnings: dict[str, str] = {}  # What is wrong just now, by subject.
        self._configured: dict[str, str] = {}  # By name, a digest of what the configuration says about it.
        self.started = False  # Every start-up model is listed, though its workers may still be loading.
        self._startup_ended = anyio.Event()
        self._in_progress: set[anyio.CancelScope] = set()

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        self.scratch = await to_thread.run_sync(lambda: Scratch(like_torchserve=self._like_torchserve))
        try:
            if self.settings.metrics_config:  # Read now, for the models that are registered later too.
                await to_thread.run_sync(self.scratch.copy_of, self.settings.metrics_config)
            if self.settings.model_store:
                await to_thread.run_sync(sweep_copies, self.settings.model_store)
            async with anyio.create_task_group() as self._changes:
                yield
                self._changes.cancel_scope.cancel()
        finally:
            for model in self.models(hidden=True):
                await close_opener(model.opener, for_good=False)
            with anyio.CancelScope(shield=True):
                await to_thread.run_sync(self.scratch.close)

    async def wait_started(self) -> None:
        await self._startup_ended.wait()
        if not self.started:
            raise _shutting_down()

    def abort(self) -> None:
        """Undo the changes in progress and answer those who wait, so that no download holds up a shutdown."""
        self._startup_ended.set()
        for scope in self._in_progress:
            scope.cancel()

    async def register(
        self,
        declared: ModelSettings,
        *,
        initial_workers: int | None = None,
        synchronous: bool = True,
        from_api: bool = True,
    ) -> Model:
        """Add a model. If `synchronous`, nobody sees it until its workers are ready, or ever if they fail.

        `initial_workers` counts where neither `declared` nor model-config.yaml has a number. `from_api`
        limits the model to the store and `allowed_urls`, and has snapshots restore it.
        """
        await self.wait_started()
        opener = self.opener(from_api=from_api, at_startup=False)
        return await self.to_the_end(lambda: self.add(declared, opener, initial_workers, wait=synchronous))

    async def unregister(self, name: str, version: str | None = None) -> None:
        """The name goes at once; this returns when the requests that it had accepted are answered."""
        await self.wait_started()
        if name not in self._versions and self._forget_startup_error(name):
            self.changed()
            return
        model = self.get(name, version)
        if model.workflow:
            raise Conflict(
                f"Model {name} is a node of the workflow {model.workflow}; unregister that instead"
            )
        self._unlist(model)
        if name not in self._versions:
            self._forget_startup_error(name)
            self.choices.pop(name, None)
        self.changed()
        await self.to_the_end(functools.partial(self._retire, model))

    async def scale(
        self,
        name: str,
        version: str | None,
        min_workers: int,
        max_workers: int,
        *,
        synchronous: bool = False,
        options: Mapping[str, Any] | None = None,
    ) -> Model:
        """Also retries a model that failed. If that fails again, it stays listed with the cause.

        It wakes a model that is asleep. `options` say when it sleeps and grows from now on.
        """
        await self.wait_started()
        model = self.get(name, version)
        limits.check_workers(min_workers, max_workers)
        model.configure(options or {})
        model.scale(min_workers, max_workers)
        self.changed()
        if synchronous:
            await model.pool.claim_workers()
        return model

    async def set_default(self, name: str, version: str) -> Model:
        """Traffic never moves to a version that is loading or has failed: this waits, or raises its cause."""
        await self.wait_started()
        model = self.get(name, version)
        if model.pool.status is Status.LOADING and not self.is_default(model):
            await model.pool.claim_workers()
            model = self.get(name, version)  # It may have gone meanwhile.
        failure = model.pool.load_failure
        if model.pool.status is Status.FAILED and failure and not self.is_default(model):
            raise Conflict(f"{model.spec.label} cannot be the default: it failed to load: {failure.summary}")
        self._list(model, as_default=True)
        traffic.follow_default(self, model)
        if name in self._configured:
            self.choices[name] = DefaultChoice(version=version, configuration=self._configured[name])
        self.changed()
        return model

    async def reload(self, model: Model, declared: ModelSettings | None = None) -> None:
        """Give the model workers that run its files as they are now. The old ones serve until then."""
        opener, declared = model.opener, declared or model.declared
        # What was unpacked for the old workers stays until they have gone.
        previous = opener.cleanup.pop_all()
        opener.cleanup.callback(previous.close)
        same = declared.model_copy(update={"version": model.version})
        resolved = await to_thread.run_sync(lambda: with_requirements(resolve(same, opener), opener))
        await self.manager.replace(model.pool, resolved.spec)
        model.resolved, model.declared = resolved, declared
        await model.pool.wait_settled()
        await to_thread.run_sync(previous.close)

    async def add(
        self,
        declared: ModelSettings,
        opener: Opener,
        initial_workers: int | None,
        *,
        wait: bool = False,
        hidden: bool = False,
        workflow: str = "",
    ) -> Model:
        """The change itself, which a cancellation undoes. The model takes `opener` over."""
        async with contextlib.AsyncExitStack() as undo:
            undo.push_async_callback(close_opener, opener, for_good=not opener.at_startup)
            # A workflow's nodes load with it, so that a broken one is refused.
            resolved = await to_thread.run_sync(
                resolve if workflow else lazy.resolve_for_listing, declared, opener
            )
            loads = bool(workflow) or not resolved.spec.lazy
            with self._reserving(resolved.spec.name, resolved.spec.version, workflow):
                if loads:
                    resolved = await to_thread.run_sync(with_requirements, resolved, opener)
                pool = await self.manager.add(resolved.spec, at_startup=opener.at_startup, opened=loads)
                undo.push_async_callback(self.manager.remove, pool, 0)
                model = Model(target_of(declared), pool, declared, resolved, opener, hidden, workflow)
                pool.before_load = functools.partial(self.restore_files, model, thorough=True)
                pool.open = functools.partial(self._open_lazy, model)
                model.redeclare(name=model.name, url=opener.copy.path.name if opener.copy else declared.url)
                model.scale(*self._worker_counts(resolved, initial_workers, opener), wake=loads)
                if wait:
                    await pool.claim_workers()
                self._list(model, as_default=declared.default_version)
            undo.pop_all()
        log.info("Registered %s from %r", model.spec.label, model.public_url)
        if not opener.at_startup:
            self._forget_startup_error(model.name)
            self.changed()
        return model

    async def remove(self, model: Model) -> None:
        """The reverse of `add`."""
        self._unlist(model)
        await self._retire(model)

    async def _open_lazy(self, model: Model) -> None:
        declared = model.declared
        resolved = await to_thread.run_sync(lazy.open_listed, model.resolved, declared, model.opener)
        await self.manager.replace(model.pool, resolved.spec)
        model.resolved = resolved
        # The management API may have changed these meanwhile.
        model.configure(model.declared.model_dump(include=set(ELASTIC_OPTIONS), exclude_none=True))

    def _worker_counts(self, resolved: Resolved, asked: int | None, opener: Opener) -> tuple[int, int]:
        if asked is None and not opener.at_startup:
            asked = self.settings.api_initial_workers
            if resolved.spec.lazy:  # It starts with none anyway, and would stay a 503.
                asked = asked or None
        if asked is None:
            asked = self.settings.default_workers_per_model
        if asked is None and all(layer.min_workers is None for layer in resolved.layers):
            asked = min(self.manager.default_workers(resolved.spec), limits.MAX_WORKERS)
        return resolved.worker_counts(asked or 0, self.manager.cpus)

    async def _retire(self, model: Model) -> None:
        try:
            await self.manager.remove(model.pool, self.settings.unregister_model_timeout)
        finally:
            await close_opener(model.opener, for_good=True)
        self.warnings.pop(model.spec.label, None)
        log.info("Unregistered %s", model.spec.label)
        self.changed()  # Again, now that its pool has gone too.

    async def to_the_end(self, change: Callable[[], Awaitable[T]]) -> T:
        """Run `change` in a task of ours, out of reach of whatever cancels the caller."""
        outcome: Future[T] = Future()
        ended = anyio.Event()

        async def run() -> None:
            try:
                with scope:
                    outcome.set_result(await change())
            except Exception as error:
                outcome.set_exception(error)
            finally:
                self._in_progress.remove(scope)
                ended.set()

        self._in_progress.add(scope := anyio.CancelScope())
        self._changes.start_soon(run)
        await ended.wait()
        if not outcome.done():
            raise _shutting_down()
        return outcome.result()

    def opener(self, *, from_api: bool, at_startup: bool) -> Opener:
        return Opener(
            settings=self.settings,
            scratch=self.scratch,
            from_api=from_api,
            at_startup=at_startup,
            checkpoint=from_thread.check_cancelled,
        )

    def restore_files(self, model: Model, *, thorough: bool) -> None:
        """As `Opener.restore`, with a warning for a failure. It blocks, so keep it off the loop."""
        label = model.spec.label
        try:
            model.opener.restore(thorough)
        except (OSError, ServingError) as error:
            if label not in self.warnings:
                log.warning("Files have vanished, and cannot be put back: %s", error, extra={"model": label})
            self.warnings[label] = f"Files of model {label} have vanished, and cannot be put back: {error}"
        else:
            self.warnings.pop(label, None)

    def changed(self) -> None:
        for model in self.models():
            if model.declared.default_version != self.is_default(model):
                model.redeclare(default_version=self.is_default(model))
        traffic.review(self)
        self.on_change()

    def _forget_startup_error(self, name: str) -> bool:
        return any([self.unopened.pop(name, None), self.startup_errors.pop(name, None)])

    def _unknown(self, name: str) -> Exception:
        if name in self.startup_errors:
            return Unavailable(f"Model {name} could not be opened at start-up; GET /models has the cause")
        return super()._unknown(name)


def _shutting_down() -> Unavailable:
    return Unavailable("The server is shutting down")


async def close_opener(opener: Opener, *, for_good: bool) -> None:
    with anyio.CancelScope(shield=True):
        await to_thread.run_sync(functools.partial(opener.close, for_good=for_good))
