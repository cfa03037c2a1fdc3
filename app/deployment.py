"""Keeps the server's models and workflows in step with the disk, from start-up to shutdown."""

import contextlib
import logging
import time
from functools import partial
from weakref import WeakKeyDictionary

import anyio
from anyio import to_thread

from app.config.listen import exposure_warnings
from app.config.settings import TorchServeSettings
from app.config.state import run_dir, state_dir
from app.registry.model import Model
from app.registry.registry import Registry
from app.registry.reload import reload_on_change
from app.registry.resolve import unmatched_overrides
from app.registry.saved import Saved
from app.registry.snapshots import JsonFormat, Snapshots, TorchServeFormat, imported
from app.workflows.registry import Workflows
from app.workflows.reload import reloadables
from workers.errors import ServingError

log = logging.getLogger("relight.config")

LOOK_EVERY_S = 1  # For a snapshot that is still to be written, and for files that have vanished.
RETRY_FILES_S = 60  # Putting files back may mean a download, so a failure is not repeated at once.


class Deployment:
    """Event loop only."""

    def __init__(self, registry: Registry, workflows: Workflows) -> None:
        self._registry = registry
        self._workflows = workflows
        self._snapshots: list[Snapshots] = []

    async def load(self) -> None:
        registry = self._registry
        for warning in exposure_warnings(registry.settings):
            log.warning("%s", warning)
        log.info("The console is at %s/console", registry.settings.management_address or "")
        saved = self._open_snapshots()
        await registry.load_at_startup(saved, partial(self._workflows.load_at_startup, saved))
        served: dict[str, list[str]] = {}
        for model in registry.models(hidden=True):
            served.setdefault(model.name, []).append(model.version)
        for warning in unmatched_overrides(registry.settings, served):
            log.warning("%s", warning)

    def record(self) -> None:
        """Call it after each change, before that is answered."""
        if self._registry.started:  # Until then, some of the models would be saved in place of all.
            self._workflows.add_to(saved := self._registry.saved())
            for snapshots in self._snapshots:
                snapshots.record(saved)
            self._show_problem()

    async def maintain(self) -> None:
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(reload_on_change, self._registry, partial(reloadables, self._workflows))
            tasks.start_soon(self._keep_files)
            while True:
                await anyio.sleep(LOOK_EVERY_S)
                for snapshots in self._snapshots:
                    snapshots.catch_up()
                self._show_problem()

    def close(self) -> None:
        """Stop recording, so that unloading the models is not taken for a change."""
        while self._snapshots:
            self._snapshots.pop().close()

    def _open_snapshots(self) -> Saved:
        """Choose where changes are saved, and return what to start from."""
        settings, saved = self._registry.settings, None
        if folder := run_dir():  # Under the supervisor, a crash loses nothing even with snapshots off.
            self._snapshots.append(Snapshots(last_run := JsonFormat(folder / "snapshots", for_crashes=True)))
            if saved := last_run.read():
                log.info("Resuming with the models that the last server had")
        if isinstance(settings, TorchServeSettings):
            saved = saved or imported(settings)
            if settings.snapshots:
                self._snapshots.append(Snapshots(TorchServeFormat(settings, self._registry)))
        elif settings.snapshots:
            self._snapshots.append(Snapshots(own := JsonFormat(state_dir(settings) / "snapshots")))
            saved = saved or own.read()
        return saved or Saved.nothing()

    def _show_problem(self) -> None:
        if problems := [snapshots.problem for snapshots in self._snapshots if snapshots.problem]:
            self._registry.warnings["snapshot"] = problems[-1]
        else:
            self._registry.warnings.pop("snapshot", None)

    async def _keep_files(self) -> None:
        """A worker checks its files before it loads. This is for those that read them later."""
        registry, next_retry = self._registry, 0.0
        remade: WeakKeyDictionary[Model, int] = WeakKeyDictionary()

        def awake() -> list[Model]:
            return [model for model in registry.models(hidden=True) if model.pool.target]

        def restore(models: list[Model]) -> None:
            for model in models:
                registry.restore_files(model, thorough=False)

        while True:
            await anyio.sleep(LOOK_EVERY_S)
            models = awake()
            if time.monotonic() < next_retry:
                models = [model for model in models if model.spec.label not in registry.warnings]
            else:
                next_retry = time.monotonic() + RETRY_FILES_S
            await to_thread.run_sync(restore, models, abandon_on_cancel=True)
            for model in awake():
                if remade.get(model, 0) == model.opener.times_remade:
                    continue
                remade[model] = model.opener.times_remade
                log.warning("Its folder had vanished, and was made again", extra={"model": model.spec.label})
                # The old workers' working directory is gone, but replacing them would end their sequences.
                if not model.spec.sequence_batching:
                    with contextlib.suppress(OSError, ServingError):
                        await registry.manager.replace(model.pool, model.spec)
