"""Give a model or a workflow new workers when its files change, and keep the old if those fail."""

import contextlib
import logging
import math
import time
from collections.abc import Awaitable, Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import anyio
from anyio import to_thread
from anyio.abc import TaskGroup

from app.registry.model import Model
from app.registry.registry import Registry
from app.registry.reload.files import Files, files_of, files_of_unopened
from workers.errors import ServingError
from workers.failures import LoadFailed
from workers.scheduling.worker import WorkerView

log = logging.getLogger("relight.reload")

QUIET_S = 0.15  # A file that has not changed for this long is taken to be whole.
_NEW_MODELS_MS = 500  # How soon a model that was just registered is watched.


@dataclass(frozen=True)
class Reloadable:
    label: str
    files: Callable[[], Files]  # It blocks.
    reload: Callable[[], Awaitable[object]]
    workers: Callable[[], Sequence[WorkerView]] = list  # There are none if it could not even be opened.


Reloadables = Mapping[Hashable, Reloadable]


@dataclass(eq=False)
class _Watched:
    subject: Reloadable
    files: Files
    swap: anyio.CancelScope = field(default_factory=anyio.CancelScope)


async def reload_on_change(registry: Registry, others: Callable[[], Reloadables] = dict) -> None:
    """`others` gives what there is to watch besides the registry's models."""
    if registry.settings.reload:
        with contextlib.suppress(ServingError):  # A shutdown, before start-up has ended.
            await registry.wait_started()
        async with anyio.create_task_group() as tasks:
            await _Reloader(registry, others, tasks).run()


class _Reloader:
    """A file event only prompts a look. A model reloads if the files that it is made of differ."""

    def __init__(self, registry: Registry, others: Callable[[], Reloadables], tasks: TaskGroup) -> None:
        self._others = others
        self._registry = registry
        self._tasks = tasks
        self._watched: dict[Hashable, _Watched] = {}

    async def run(self) -> None:
        import watchfiles

        logging.getLogger("watchfiles").setLevel(logging.WARNING)  # Or it logs each event.
        await self._follow_registry()
        while True:
            folders, looked = self._folders(), False
            if not folders:
                await anyio.sleep(_NEW_MODELS_MS / 1000)
                await self._follow_registry()
                continue
            # Not recursive: a handler's folder may hold a virtual environment, or be someone's home.
            events = watchfiles.awatch(
                *folders,
                watch_filter=lambda _, path: self._may_matter(Path(path)),
                recursive=False,
                debounce=300,
                rust_timeout=_NEW_MODELS_MS,
                yield_on_timeout=True,
            )
            with contextlib.suppress(FileNotFoundError):  # A folder went just now.
                async with contextlib.aclosing(events):
                    async for changes in events:
                        await self._follow_registry()
                        if changes or not looked:  # The first look is for what happened between two watches.
                            looked = True
                            for watched in list(self._watched.values()):
                                await self._look(watched)
                        if self._folders() != folders:
                            break

    def _folders(self) -> dict[Path, int]:
        """With their inodes, since a watch ends with a folder that is deleted and made again."""
        found = {}
        for folder in {path.parent for watched in self._watched.values() for path in watched.files.paths}:
            with contextlib.suppress(OSError):
                found[folder] = folder.stat().st_ino
        return found

    def _may_matter(self, path: Path) -> bool:
        return path.suffix in (".py", "") or any(path in each.files.paths for each in self._watched.values())

    async def _follow_registry(self) -> None:
        wanted = {**self._others(), **self._unopened()}
        wanted.update((model, self._listed(model)) for model in self._registry.models())
        for key in self._watched.keys() - wanted.keys():
            self._watched.pop(key).swap.cancel()
        for key, subject in wanted.items():
            if key not in self._watched:
                self._watched[key] = watched = _Watched(subject, await to_thread.run_sync(subject.files))
                if not watched.files.paths:
                    message = "reload has no files to watch, since it comes from a URL or the hub"
                    log.warning(message, extra={"model": subject.label})
                loaded_at = min((worker.started_at for worker in subject.workers()), default=math.inf)
                if edited := watched.files.written_since(loaded_at):
                    self._start(watched, edited)

    def _listed(self, model: Model) -> Reloadable:
        return Reloadable(
            model.spec.label,
            lambda: files_of(model.spec, model.declared, self._registry.settings.model_store),
            partial(self._registry.reload, model),
            lambda: model.pool.all_workers,
        )

    def _unopened(self) -> dict[Hashable, Reloadable]:
        registry = self._registry
        return {
            name: Reloadable(
                name,
                partial(files_of_unopened, declared, registry.settings.model_store),
                partial(registry.register, declared, from_api=False, synchronous=False),
            )
            for name, failed in registry.unopened.items()
            for declared, from_api in failed
            if not from_api
        }

    async def _look(self, watched: _Watched) -> None:
        files, loading = await to_thread.run_sync(watched.subject.files), watched.files.loading
        if not files.changed_from(watched.files, guesses=not loading):
            return
        while True:
            await anyio.sleep(QUIET_S)
            earlier, files = files, await to_thread.run_sync(watched.subject.files)
            if not files.changed_from(earlier, guesses=True):
                break
        changed, watched.files = files.changed_from(watched.files, guesses=True), files
        if changed:
            self._start(watched, changed)

    def _start(self, watched: _Watched, changed: list[Path]) -> None:
        watched.swap.cancel()  # A newer edit does not wait for the load of an older one.
        watched.swap = anyio.CancelScope()
        watched.files.loading = True
        self._tasks.start_soon(self._reload, watched, watched.swap, ", ".join(path.name for path in changed))

    async def _reload(self, watched: _Watched, scope: anyio.CancelScope, names: str) -> None:
        subject, started = watched.subject, time.monotonic()
        tags = {"model": subject.label}
        log.info("Reloading, since %s changed", names, extra=tags)
        with scope:
            try:
                await subject.reload()
            except Exception as error:
                if not isinstance(error, LoadFailed):  # The pool has logged that one, with its traceback.
                    log.error("%s", error, extra=tags, exc_info=not isinstance(error, ServingError))
                serving = any(worker.loaded for worker in subject.workers())
                then = "the previous code keeps serving" if serving else "waiting for the next change"
                log.warning("Not reloaded; %s", then, extra=tags)
            else:
                log.info("Reloaded in %.2f s", time.monotonic() - started, extra=tags)
            after_load = await to_thread.run_sync(subject.files)
            watched.files.guesses = after_load.guesses
            watched.files.loading = False
