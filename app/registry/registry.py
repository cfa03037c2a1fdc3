"""The models that this server has: finding them, changing them, and listing them at start-up."""

import contextlib
import functools
import hashlib
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future
from typing import Any, NamedTuple, TypeVar

import anyio
from anyio import from_thread, to_thread
from anyio.abc import TaskGroup

from app.config.settings import (
    ELASTIC_OPTIONS,
    DefaultChoice,
    ModelSettings,
    Settings,
    TorchServeSettings,
)
from app.config.split import Rollback, Split
from app.registry import lazy, limits, startup, traffic
from app.registry.errors import Conflict, DefaultVersionInUse, VersionNotFound
from app.registry.model import Model
from app.registry.resolve import Resolved, resolve, with_requirements
from app.registry.saved import Configured, Saved
from app.registry.traffic import Period
from app.sources.opener import Opener, fallback_name, target_of
from app.sources.scratch import Scratch
from app.sources.store import sweep_copies
from app.sources.urls import DownloadFailed, public_url
from workers.errors import InvalidModel, ModelNotFound, ServingError, Unavailable
from workers.manager import PoolManager
from workers.pools.pool import Status
from workers.spec import ModelSpec

log = logging.getLogger("relight.registry")

T = TypeVar("T")


class Unopened(NamedTuple):
    declared: ModelSettings
    from_api: bool


class Registry:
    """Event loop only. A change that has begun is finished or undone, even if its caller is cancelled."""

    scratch: Scratch
    _changes: TaskGroup

    def __init__(self, settings: Settings, manager: PoolManager) -> None:
        self.settings = settings
        self.manager = manager
        self.on_change: Callable[[], None] = lambda: None
        self.started = False  # Every start-up model is listed, though its workers may still be loading.
        self.warnings: dict[str, str] = {}  # What is wrong just now, by subject.
        self._startup_ended = anyio.Event()
        self._in_progress: set[anyio.CancelScope] = set()
        self._reserved: dict[tuple[str, str], str] = {}  # Being registered, each with its workflow, if any.
        self._undecided: set[str] = set()  # Start-up may still list the version that is to be the default.

        # The rest are by the model's name.
        self.traffic: dict[str, Split] = {}  # `app/registry/traffic.py` changes these three.
        self.periods: dict[str, Period] = {}
        self.rollbacks: dict[str, list[Rollback]] = {}
        self.startup_errors: dict[str, str] = {}  # Each stays until its name is registered or unregistered.
        self.unopened: dict[str, list[Unopened]] = {}  # What start-up could not open.
        self._versions: dict[str, dict[str, Model]] = {}
        self._defaults: dict[str, Model] = {}
        self._choices: dict[str, DefaultChoice] = {}
        self._digests: dict[str, str] = {}  # Of what the configuration says about the model.

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        like_torchserve = isinstance(self.settings, TorchServeSettings)
        self.scratch = await to_thread.run_sync(lambda: Scratch(like_torchserve=like_torchserve))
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

    # Finding a model

    def get(self, name: str, version: str | None = None) -> Model:
        """The default version, unless one is named."""
        if version is None and name in self._undecided:
            raise Unavailable(f"The versions of model {name} are being opened")
        model = self._defaults.get(name) if version is None else self._versions.get(name, {}).get(version)
        if model is not None:
            return model
        if known := ", ".join(self._versions.get(name, ())):
            raise VersionNotFound(f"Model {name} has no version {version}; it has {known}")
        if name in self.startup_errors:
            raise Unavailable(f"Model {name} could not be opened at start-up; GET /models has the cause")
        raise ModelNotFound(f"Model not found: {name}")

    def versions(self, name: str) -> list[Model]:
        return list(self._versions[self.get(name).name].values())

    def models(self, *, hidden: bool = False) -> list[Model]:
        """Every version, oldest first within a name. `hidden` includes the hidden ones."""
        every = [model for versions in self._versions.values() for model in versions.values()]
        return every if hidden else [model for model in every if not model.hidden]

    def listed(self, name: str, version: str) -> Model | None:
        return self._versions.get(name, {}).get(version)

    def listed_versions(self, name: str) -> list[Model]:
        return list(self._versions.get(name, {}).values())

    def is_shadow(self, name: str, version: str) -> bool:
        return name in self.traffic and self.traffic[name].shadow == version

    def is_default(self, model: Model) -> bool:
        return self._defaults.get(model.name) is model

    # Changing the models

    async def register(
        self,
        declared: ModelSettings,
        *,
        initial_workers: int | None = None,
        synchronous: bool = True,
        from_api: bool = True,
    ) -> Model:
        """Add a model. If `synchronous`, it is listed only once its workers are ready.

        `initial_workers` counts where neither `declared` nor model-config.yaml has a number. `from_api`
        limits the model to the store and `allowed_urls`, and has snapshots restore it.
        """
        await self.wait_started()
        opener = self.opener(from_api=from_api, at_startup=False)
        return await self.to_the_end(lambda: self.add(declared, opener, initial_workers, wait=synchronous))

    async def unregister(self, name: str, version: str | None = None) -> None:
        """Remove the name at once, and return when the requests that it had accepted are answered."""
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
            self._choices.pop(name, None)
            self.rollbacks.pop(name, None)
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
        """Set the numbers of workers, and the `options` for sleeping and growing.

        This wakes a model that is asleep, and retries one that failed, which stays listed if it fails again.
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
        """Waits for a version that is loading, and refuses one that has failed."""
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
        if name in self._digests:
            self._choices[name] = DefaultChoice(version=version, configuration=self._digests[name])
        self.changed()
        return model

    async def reload(self, model: Model, declared: ModelSettings | None = None) -> None:
        """Give the model workers that run its files as they are now. The old ones serve until then."""
        opener = model.opener
        async with model.opening:
            # What was unpacked for the old workers stays until they have gone.
            previous = opener.cleanup.pop_all()
            opener.cleanup.callback(previous.close)
            same = (declared or model.declared).model_copy(update={"version": model.version})
            resolved = await to_thread.run_sync(lambda: with_requirements(resolve(same, opener), opener))
            await self.manager.replace(model.pool, resolved.spec)
            model.resolved, model.declared = resolved, declared or model.declared
        await model.pool.wait_settled()
        traffic.follow_reload(self, model)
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
        """Open a model and list it. Cancelling this undoes it. The model takes `opener` over."""
        async with contextlib.AsyncExitStack() as undo:
            undo.push_async_callback(close_opener, opener, for_good=not opener.at_startup)
            resolved = await to_thread.run_sync(lazy.resolve_for_listing, declared, opener)
            loads = not resolved.spec.lazy
            self._check_adapter_names(resolved.spec)
            with self._reserving(resolved.spec.name, resolved.spec.version, workflow):
                if loads:
                    resolved = await to_thread.run_sync(with_requirements, resolved, opener)
                pool = await self.manager.add(
                    resolved.spec,
                    at_startup=opener.at_startup,
                    opened=loads,
                    before_load=lambda: self.restore_files(model, thorough=True),
                    open=lambda: self._open_lazy(model),
                )
                undo.push_async_callback(self.manager.remove, pool, 0)
                model = Model(target_of(declared), pool, declared, resolved, opener, hidden, workflow)
                model.redeclare(name=model.name, url=opener.copy.path.name if opener.copy else declared.url)
                model.scale(*self._worker_counts(resolved, initial_workers, opener), wake=loads)
                if wait:
                    await pool.claim_workers()
                self._list(model, as_default=declared.default_version)
            undo.pop_all()
        log.info("Registered %s from %r", model.spec.label, model.public_url)
        if not opener.at_startup:
            self._forget_startup_error(model.name)
            # One that could not be opened went by its file's name, which need not be its manifest's.
            if Unopened(declared, opener.from_api) in self.unopened.get(fallback_name(declared), ()):
                self._forget_startup_error(fallback_name(declared))
            self.changed()
        return model

    async def remove(self, model: Model) -> None:
        """The reverse of `add`."""
        self._unlist(model)
        await self._retire(model)

    async def _open_lazy(self, model: Model) -> None:
        async with model.opening:
            opened = await to_thread.run_sync(lazy.open_listed, model.resolved, model.declared, model.opener)
            await self.manager.replace(model.pool, opened.spec)
            model.resolved = opened
        # The management API may have changed these meanwhile.
        model.configure(model.declared.model_dump(include=set(ELASTIC_OPTIONS), exclude_none=True))

    def _worker_counts(self, resolved: Resolved, asked: int | None, opener: Opener) -> tuple[int, int]:
        if asked is None and not opener.at_startup:
            asked = self.settings.api_initial_workers
            if resolved.spec.lazy:  # With 0 workers it could never wake, so 0 counts as unset.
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
        """Run `change` in a task of its own, so that cancelling the caller does not stop it halfway."""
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
        """Call it after each change, before that is answered."""
        for model in self.models():
            if model.declared.default_version != self.is_default(model):
                model.redeclare(default_version=self.is_default(model))
        traffic.review(self)
        self.on_change()

    def _forget_startup_error(self, name: str) -> bool:
        return any([self.unopened.pop(name, None), self.startup_errors.pop(name, None)])

    def _check_adapter_names(self, spec: ModelSpec) -> None:
        """A client's `model` must mean one thing, though several versions of a model may list an adapter."""
        others = [model.spec for model in self.models(hidden=True) if model.name != spec.name]
        taken = {name for other in others for name in (other.name, *other.adapters)}
        if twice := ({spec.name} & (taken | spec.adapters.keys())) or taken & spec.adapters.keys():
            raise InvalidModel(
                f"Cannot serve {spec.label}: the name {min(twice)} would stand both for an adapter in "
                "config.hub.adapters and for another model or adapter"
            )

    @contextlib.contextmanager
    def _reserving(self, name: str, version: str, workflow: str) -> Iterator[None]:
        """Hold a name and version while its model gets ready to be listed."""
        if version in self._versions.get(name, {}):
            raise Conflict(f"Model version {version} is already registered for model {name}")
        if (name, version) in self._reserved:
            raise Conflict(f"Model version {version} is already being registered for model {name}")
        owners = [model.workflow for model in self._versions.get(name, {}).values()]
        owners += [owner for (other, _), owner in self._reserved.items() if other == name]
        if owners and (workflow or any(owners)):
            raise Conflict(f"The name {name} is taken, and a workflow's node cannot have a second version")
        self._reserved[name, version] = workflow
        try:
            yield
        finally:
            del self._reserved[name, version]

    def _list(self, model: Model, *, as_default: bool) -> None:
        self._versions.setdefault(model.name, {})[model.version] = model
        if as_default or model.name not in self._defaults:
            self._defaults[model.name] = model

    def _unlist(self, model: Model) -> None:
        versions, split = self._versions[model.name], self.traffic.get(model.name)
        if len(versions) == 1:
            del self._versions[model.name], self._defaults[model.name]
        elif self.is_default(model):
            raise DefaultVersionInUse(
                f"{model.version} is the default version of {model.name}; "
                "make another one the default, or unregister the others first"
            )
        elif split and split.weights.get(model.version):
            raise Conflict(f"{model.spec.label} takes traffic; first change or end /traffic/{model.name}")
        else:
            del versions[model.version]
        if split and model.name in self._versions and (rest := split.without(model.version)):
            self.traffic[model.name] = rest
        else:
            self.traffic.pop(model.name, None)

    # Saving, and starting from what was saved

    def saved(self) -> Saved:
        """What could not be opened is kept too: one start without the store mounted must not forget it."""
        models = [(model.declared, model.from_api) for model in self.models() if not model.workflow]
        models += [each for failed in self.unopened.values() for each in failed]
        return Saved(
            format=1,
            models=[declared for declared, from_api in models if from_api],
            choices=self._choices,
            traffic=traffic.choices(self),
            configured=Configured(
                models=[declared for declared, from_api in models if not from_api],
                digests=self._digests,
                errors={key: cause for key, cause in self.startup_errors.items() if key not in self.unopened},
            ),
        )

    async def load_at_startup(self, saved: Saved, then: Callable[[], Awaitable[None]] | None = None) -> None:
        """List what the configuration names, what the API had registered, then the rest of the store.

        The first to claim a name and version keeps it. A bad model raises nothing. `then` adds the
        workflows, before start-up counts as over.
        """
        configured = saved.configured.models if saved.configured else startup.declared_models(self.settings)
        traffic.restore(self, saved.traffic)
        self._choices = dict(saved.choices)
        self._hold_defaults([*configured, *saved.models])
        for declared in configured:
            if model := await self._open_at_startup(declared, from_api=False):
                options = declared.model_dump_json(exclude_defaults=True)
                said = self._digests.get(model.name, ""), model.version, options
                self._digests[model.name] = hashlib.sha256(repr(said).encode()).hexdigest()
        pinned = {model.name for model in self.models() if model.declared.default_version}
        for declared in saved.models:
            if declared.name in pinned:
                declared = declared.model_copy(update={"default_version": False})
            await self._open_at_startup(declared, from_api=True)
        if saved.configured:
            self._digests |= saved.configured.digests
            self.startup_errors |= saved.configured.errors
        else:
            await self._open_rest_of_store()
        self._apply_choices(after_crash=saved.configured is not None)
        self._undecided = set()
        if then is not None:
            await then()
        self.started = True
        self._startup_ended.set()
        self.changed()

    def mirror(
        self,
        models: Iterable[tuple[Model, bool]],
        *,
        startup_errors: dict[str, str],
        traffic: dict[str, Split],
        periods: dict[str, Period],
        rollbacks: dict[str, list[Rollback]],
        started: bool,
    ) -> None:
        """Show what another process's registry has. Each model comes with whether it is the default."""
        self._versions, self._defaults = {}, {}
        for model, is_default in models:
            self._list(model, as_default=is_default)
        self.startup_errors = startup_errors
        self.traffic, self.periods, self.rollbacks = traffic, periods, rollbacks
        if started:
            self.started = True
            self._startup_ended.set()

    def note_startup_error(self, name: str, error: Exception, target: str = "") -> None:
        expected = isinstance(error, ServingError)
        self.startup_errors[name] = cause = str(error) if expected else f"{type(error).__name__}: {error}"
        log.error("Cannot serve %r: %s", target or name, cause, exc_info=not expected)

    def _hold_defaults(self, coming: list[ModelSettings]) -> None:
        """A request must not reach a version that was rolled back, just because that one is listed first."""
        names = [declared.name for declared in coming]
        pinned = {each.name for each in coming if each.default_version and names.count(each.name) > 1}
        self._undecided = {name for name in [*self._choices, *pinned] if name}

    def _apply_choices(self, *, after_crash: bool) -> None:
        """A default that the API chose holds until the configuration says something new about the model."""
        for name, choice in list(self._choices.items()):
            chosen = self.listed(name, choice.version)
            if self._digests.get(name) == choice.configuration:
                if chosen:
                    self._list(chosen, as_default=True)
            elif after_crash:  # The configuration was not read again, so what was the default stays so.
                if chosen and chosen.declared.default_version:
                    self._list(chosen, as_default=True)
            elif not self.startup_errors:  # A version that failed to open changes the digest too.
                del self._choices[name]
                if chosen and not self.is_default(chosen):
                    message = "The configuration of %s has changed, so %s is no longer its default version"
                    log.warning(message, name, choice.version)

    async def _open_rest_of_store(self) -> None:
        try:
            rest = await to_thread.run_sync(startup.store_models, self.settings)
        except ServingError as error:
            self.note_startup_error("model_store", error)
            return
        from_api = [model for model in self.models() if model.from_api]
        restored = {model.declared.url for model in from_api if model.name == model.resolved.manifest.name}
        for declared in (each for each in rest if each.url not in restored):
            if model := await self._open_at_startup(declared, from_api=False):
                self._digests.setdefault(model.name, "")
        for model in self.models():  # A restored version is not the default just for being listed first.
            default = self._defaults[model.name]
            if default.from_api and not (default.declared.default_version or model.from_api):
                self._list(model, as_default=True)

    async def _open_at_startup(self, declared: ModelSettings, *, from_api: bool) -> Model | None:
        target, name = public_url(target_of(declared)), fallback_name(declared)
        try:
            return await self.add(declared, self.opener(from_api=from_api, at_startup=True), None)
        except Conflict as error:
            log.log(logging.INFO if from_api else logging.WARNING, "Skipping %r: %s", target, error.message)
        except Exception as error:
            left_over = self.settings.left_over if isinstance(self.settings, TorchServeSettings) else []
            if declared.url in left_over and isinstance(error, ModelNotFound | DownloadFailed):
                message = "Skipping the snapshot's model %s, which this start did not ask for: %s"
                log.warning(f"{message}. DELETE /models/%s forgets it", name, error, name)
            else:
                self.note_startup_error(name, error, target)
            self.unopened.setdefault(name, []).append(Unopened(declared, from_api))
        return None


def _shutting_down() -> Unavailable:
    return Unavailable("The server is shutting down")


async def close_opener(opener: Opener, *, for_good: bool) -> None:
    with anyio.CancelScope(shield=True):
        await to_thread.run_sync(functools.partial(opener.close, for_good=for_good))
