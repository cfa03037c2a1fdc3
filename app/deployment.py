"""Keeps the server's models and workflows in step with the disk, from start-up to shutdown."""

import contextlib
import logging
import time
from functools import partial
from weakref import WeakKeyDictionary

import anyio
from anyio import to_thread
from pydantic import BaseModel, ValidationError

from app.config.exposure import exposure_warnings
from app.config.files import write_private
from app.config.state import run_dir
from app.config.validate import first_problem
from app.registry import traffic
from app.registry.model import Model
from app.registry.registry import Registry
from app.registry.reload.reloader import reload_on_change
from app.registry.resolve import unmatched_overrides
from app.registry.snapshots import Snapshots
from app.registry.state import RegistryState
from app.workflows.registry import Workflows, WorkflowsState
from app.workflows.reload import reloadables
from workers.errors import ServingError

log = logging.getLogger("relight.config")

LOOK_EVERY_S = 1  # For a snapshot that is still to be written, and for files that have vanished.
RETRY_FILES_S = 60  # Putting files back may mean a download, so a failure is not repeated at once.


class _State(BaseModel):
    registry: RegistryState
    workflows: WorkflowsState


class Deployment:
    """Snapshots carry the API's changes to the next start. The state in the run folder carries everything
    to the server that the supervisor starts after a crash. Event loop only."""

    def __init__(self, registry: Registry, workflows: Workflows) -> None:
        self._registry = registry
        self._workflows = workflows
        self._snapshots = Snapshots(registry.settings)
        self._state_file = folder / "models.json" if (folder := run_dir()) else None
        self._state_is_stale = False
        self._closed = False

    async def load(self) -> None:
        registry, workflows, snapshots = self._registry, self._workflows, self._snapshots
        for warning in exposure_warnings(registry.settings):
            log.warning("%s", warning)
        log.info("The console is at %s/console", registry.settings.management_address or "")
        if state := self._read_state():
            log.info("Resuming with the models that the last server had")
            await registry.resume(state.registry, partial(workflows.resume, state.workflows))
            return
        restored, registry.choices = snapshots.restore(), snapshots.choices
        traffic.restore(registry, snapshots.traffic)
        await registry.load_at_startup(restored, partial(workflows.load_at_startup, snapshots.workflows))
        served: dict[str, list[str]] = {}
        for model in registry.models(hidden=True):
            served.setdefault(model.name, []).append(model.version)
        for warning in unmatched_overrides(registry.settings, served):
            log.warning("%s", warning)

    def record(self) -> None:
        """Call it after each change, before that is answered."""
        if self._registry.started and not self._closed:
            self._snapshots.workflows = self._workflows.to_save()
            self._snapshots.record(self._registry)
            self._state_is_stale = True
            self._catch_up()

    async def maintain(self) -> None:
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(reload_on_change, self._registry, partial(reloadables, self._workflows))
            tasks.start_soon(self._keep_files)
            while True:
                await anyio.sleep(LOOK_EVERY_S)
                if self._registry.started:
                    self._snapshots.catch_up()
                    self._catch_up()

    def close(self) -> None:
        self._closed = True
        self._snapshots.close()

    def _read_state(self) -> _State | None:
        if self._state_file is None:
            return None
        try:
            return _State.model_validate_json(self._state_file.read_bytes())
        except FileNotFoundError:
            return None
        except (OSError, ValidationError) as error:
            log.warning("Starting afresh, since %s is unusable: %s", self._state_file, first_problem(error))
            return None

    def _catch_up(self) -> None:
        self._warn("snapshot", self._snapshots.problem)
        if self._state_file and (self._state_is_stale or not self._state_file.exists()):
            state = _State(registry=self._registry.state(), workflows=self._workflows.state())
            try:
                write_private(self._state_file, state.model_dump_json(exclude_unset=True))
            except OSError as error:
                problem = f"Cannot write {self._state_file}, so a crash would undo changes: {error.strerror}"
                if "state" not in self._registry.warnings:
                    log.warning("%s", problem)
                self._warn("state", problem)
            else:
                self._state_is_stale = False
                self._warn("state", "")

    def _warn(self, subject: str, problem: str) -> None:
        if problem:
            self._registry.warnings[subject] = problem
        else:
            self._registry.warnings.pop(subject, None)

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
                # The old workers stand in the deleted folder, but replacing them would end their sequences.
                if not model.spec.sequence_batching:
                    with contextlib.suppress(OSError, ServingError):
                        await registry.manager.replace(model.pool, model.spec)
