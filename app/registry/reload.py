"""Give a model or a workflow new workers when its files change, and keep the old if those fail."""

import contextlib
import logging
import math
import os
import re
import time
from collections.abc import Awaitable, Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import anyio
from anyio import to_thread
from anyio.abc import TaskGroup

from app.archives.folders import MODEL_SUFFIXES, needs_of, scripts_of
from app.archives.manifest import FILE_FIELDS, MANIFEST_PATH
from app.config.settings import ModelSettings
from app.registry.model import Model
from app.registry.registry import Registry
from app.sources import urls
from workers.errors import ServingError
from workers.failures import LoadFailed
from workers.handling.discovery import handler_module
from workers.placement.source import Script
from workers.scheduling.worker import WorkerView
from workers.spec import ModelSpec

log = logging.getLogger("relight.reload")

QUIET_S = 0.15  # A file that has not changed for this long is taken to be whole.
_NEW_MODELS_MS = 500  # How soon a model that was just registered is watched.

Stamp = tuple[int, int, int] | None  # Time of change, size and inode; None for a file that is not there.

_DOCUMENTS = ("model-config.yaml", "index_to_name.json", MANIFEST_PATH)
_WEIGHTS_NAME = re.compile(r"[^\n{}]{1,200}\.(pt|pth|pt2|onnx|safetensors|bin|ckpt)")


# The files that a model is made of, and whether they have changed. All of this part blocks.


@dataclass
class Files:
    known: dict[Path, Stamp]
    guesses: dict[Path, Stamp]  # Weights that the source names. A load may be what writes them.
    loading: bool = False

    @property
    def paths(self) -> set[Path]:
        return {*self.known, *self.guesses}

    def changed_from(self, earlier: "Files", *, guesses: bool) -> list[Path]:
        before = earlier.known | earlier.guesses
        now = self.known | (self.guesses if guesses else {})
        return sorted(path for path, stamp in now.items() if stamp != before.get(path))

    def written_since(self, epoch_s: float) -> list[Path]:
        return sorted(path for path, stamp in self.known.items() if stamp and stamp[0] > epoch_s * 1e9)


def files_of(spec: ModelSpec, declared: ModelSettings, store: Path | None) -> Files:
    if spec.command and not spec.manifest:
        return files_at(file for path in spec.command.files for file in _contents(path))
    origin = origin_of(declared.url, store)
    if declared.url and not (origin and spec.model_dir.is_relative_to(_folder_served(origin))):
        # It is served from a copy, or is a hub model, which may have a base or adapters in other folders.
        folders = filter(None, [origin, spec.base_model, *spec.adapters.values()])
        return files_at(file for folder in folders for file in _contents(folder))
    root, model = spec.model_dir, (spec.manifest or {}).get("model", {})
    modules = modules_of(spec)
    named = [root / model[key] for key in FILE_FIELDS if model.get(key)]
    known = [*modules, *(root / name for name in _DOCUMENTS), *(f for path in named for f in _contents(path))]
    return Files(_stamps(known), _stamps({root / name for name in _weights_named(modules)} - set(known)))


def files_of_unopened(declared: ModelSettings, store: Path | None) -> Files:
    handler = Path((declared.handler or "").partition(":")[0])
    given = [origin_of(declared.url, store), handler, declared.weights, declared.model_file]
    paths = [path for path in given if path and path.is_absolute()]
    folders = [path if path.is_dir() else path.parent for path in paths]
    return files_at([*paths, *(folder / name for folder in folders for name in _DOCUMENTS)])


def files_at(paths: Iterable[Path]) -> Files:
    return Files(_stamps(paths), {})


def origin_of(target: str | None, store: Path | None) -> Path | None:
    """None for what was downloaded."""
    url = (target or "").removeprefix("file://")
    path = Path(store or "", url)
    return path if url and path.is_absolute() and urls.is_path(url) else None


def _folder_served(origin: Path) -> Path:
    """Where its model would be, if it is served in place."""
    loose = origin.suffix == ".py" or origin.suffix.lower() in MODEL_SUFFIXES
    return (origin.parent if loose else origin).resolve()


def _contents(path: Path) -> list[Path]:
    with contextlib.suppress(OSError):
        return [file for file in path.iterdir() if file.suffix in (".json", ".safetensors", ".bin")]
    return [path]


def modules_of(spec: ModelSpec) -> list[Path]:
    """The handler and the modules that it imports from its folder, not whatever else lies there."""
    root, handler = spec.model_dir, handler_module(spec)
    model_file = Path((spec.manifest or {}).get("model", {}).get("modelFile") or "").stem
    first = [root / f"{handler}.py", *scripts_of(root, {"handler": handler, "modelFile": model_file})]
    with contextlib.suppress(OSError):  # An editor is in the middle of replacing a folder.
        first += (root / handler.partition(".")[0]).rglob("*.py")  # The handler may be in a package.
        return list({file: None for script in first for file in needs_of(script, root).scripts})
    return first


def _weights_named(modules: list[Path]) -> list[str]:
    strings = (text for module in modules for text in Script(module).strings(written_files=False))
    return list(filter(_WEIGHTS_NAME.fullmatch, strings))


def _stamps(paths: Iterable[Path]) -> dict[Path, Stamp]:
    """A link is watched at both ends."""
    stamps: dict[Path, Stamp] = {}
    for path in paths:
        stamp = None
        with contextlib.suppress(OSError, ValueError):
            status = path.stat()
            stamp = None if path.is_dir() else (status.st_mtime_ns, status.st_size, status.st_ino)
        stamps[path] = stamps[Path(os.path.realpath(path))] = stamp
    return stamps


# Watching them


@dataclass(frozen=True)
class Reloadable:
    label: str
    files: Callable[[], Files]  # It blocks.
    reload: Callable[[], Awaitable[object]]
    workers: Callable[[], Sequence[WorkerView]] = list  # There are none if it could not even be opened.
    opened_at: float = math.inf  # A worker that started later may still run the files of that time.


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
                loaded_at = min([subject.opened_at, *(worker.started_at for worker in subject.workers())])
                if edited := watched.files.written_since(loaded_at):
                    self._start(watched, edited)

    def _listed(self, model: Model) -> Reloadable:
        return Reloadable(
            model.spec.label,
            lambda: files_of(model.spec, model.declared, self._registry.settings.model_store),
            partial(self._registry.reload, model),
            lambda: model.pool.all_workers,
            model.opened_at,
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
