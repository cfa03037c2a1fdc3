"""The models that this server has, from its start-up on. No HTTP here."""

import hashlib
import logging
from collections.abc import Awaitable, Callable, Sequence

from anyio import to_thread

from app.config.settings import ModelSettings, TorchServeSettings
from app.registry import startup
from app.registry.changes import Changes
from app.registry.errors import Conflict
from app.registry.model import Model
from app.registry.state import Entry, RegistryState
from app.sources.opener import fallback_name, target_of
from app.sources.urls import DownloadFailed, public_url
from workers.errors import ModelNotFound, ServingError

log = logging.getLogger("relight.registry")


class Registry(Changes):
    """Lists the start-up models: from the configuration, a snapshot, or the server that this one replaces."""

    async def load_at_startup(
        self, restored: Sequence[ModelSettings] = (), then: Callable[[], Awaitable[None]] | None = None
    ) -> None:
        """List what the configuration names, what the API had registered, then the rest of the store.

        The first to claim a name and version keeps it. A bad model raises nothing. `then` adds the
        workflows, before start-up counts as over.
        """
        configured = startup.declared_models(self.settings)
        self._hold_defaults([*configured, *restored])
        for declared in configured:
            if model := await self._load_at_startup(declared, from_api=False):
                said = (
                    self._configured.get(model.name, ""),
                    model.version,
                    declared.model_dump_json(exclude_defaults=True),
                )
                self._configured[model.name] = hashlib.sha256(repr(said).encode()).hexdigest()
        pinned = {model.name for model in self.models() if model.declared.default_version}
        for declared in restored:
            if declared.name in pinned:
                declared = declared.model_copy(update={"default_version": False})
            await self._load_at_startup(declared, from_api=True)
        await self._load_rest_of_store()
        self._apply_choices()
        await self._end_startup(then)

    async def resume(self, state: RegistryState, then: Callable[[], Awaitable[None]]) -> None:
        """Start up as the server that left `state`, whatever the configuration and the snapshots say."""
        self.startup_errors |= state.startup_errors
        self.traffic = state.traffic
        self.unopened, self.choices, self._configured = state.unopened, state.choices, state.configured
        self._hold_defaults([entry.declared for entry in state.models])
        for entry in state.models:
            await self._load_at_startup(entry.declared, from_api=entry.from_api, keep=self._like_torchserve)
        await self._end_startup(then)

    def state(self) -> RegistryState:
        models = [model for model in self.models() if not model.workflow]
        return RegistryState(
            models=[Entry(declared=model.declared, from_api=model.from_api) for model in models],
            startup_errors=self.startup_errors,
            unopened=self.unopened,
            choices=self.choices,
            configured=self._configured,
            traffic=self.traffic,
        )

    def _hold_defaults(self, coming: Sequence[ModelSettings]) -> None:
        """A request must not reach a version that was rolled back, just because that one is listed first."""
        names = [declared.name for declared in coming]
        pinned = {each.name for each in coming if each.default_version and names.count(each.name) > 1}
        self._undecided = {name for name in [*self.choices, *pinned] if name}

    def _apply_choices(self) -> None:
        for name, choice in list(self.choices.items()):
            chosen = self._versions.get(name, {}).get(choice.version)
            if self._configured.get(name) == choice.configuration:
                if chosen:
                    self._list(chosen, as_default=True)
            elif not self.startup_errors:  # A version that could not be opened is no change of mind.
                del self.choices[name]
                if chosen and not self.is_default(chosen):
                    message = "The configuration of %s has changed, so %s is no longer its default version"
                    log.warning(message, name, choice.version)

    async def _end_startup(self, then: Callable[[], Awaitable[None]] | None) -> None:
        self._undecided = set()
        if then is not None:
            await then()
        self.started = True
        self._startup_ended.set()
        self.changed()

    async def _load_rest_of_store(self) -> None:
        try:
            rest = await to_thread.run_sync(startup.store_models, self.settings)
        except ServingError as error:
            self.note_startup_error("model_store", error)
            return
        restored = {
            m.declared.url for m in self.models() if m.from_api and m.name == m.resolved.manifest.name
        }
        for declared in rest:
            if declared.url not in restored and (
                model := await self._load_at_startup(declared, from_api=False)
            ):
                self._configured.setdefault(model.name, "")
        for model in self.models():  # A restored version was listed first, but that gives it no claim.
            default = self._defaults[model.name]
            if default.from_api and not (default.declared.default_version or model.from_api):
                self._list(model, as_default=True)

    async def _load_at_startup(
        self, declared: ModelSettings, *, from_api: bool, keep: bool = False
    ) -> Model | None:
        """`keep` has snapshots hold the model even if it cannot be opened, as they do the API's."""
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
            if keep or from_api or declared in self.settings.models:
                self.unopened.setdefault(name, []).append(declared)
        return None

    def note_startup_error(self, name: str, error: Exception, target: str = "") -> None:
        expected = isinstance(error, ServingError)
        self.startup_errors[name] = cause = str(error) if expected else f"{type(error).__name__}: {error}"
        log.error("Cannot serve %r: %s", target or name, cause, exc_info=not expected)
