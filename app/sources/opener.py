"""Where a model's files come from. To serve a new kind of target, add it to `Opener.open`."""

import contextlib
import hashlib
import os
import re
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

from app.archives import folders, formats
from app.archives.manifest import MANIFEST_FOLDER, Manifest, peek_manifest, read_manifest
from app.archives.unpack import Checkpoint, Limits, content_root, keep_going, unpack
from app.config.settings import ModelSettings, Settings, TorchServeSettings
from app.sources import engines, urls
from app.sources.hub import adapters
from app.sources.hub import describe as hub
from app.sources.hub.files import check_pulled, is_saved_model
from app.sources.hub.tasks import detect_task
from app.sources.scratch import Scratch
from app.sources.store import StoreCopy, keep_copy, stem
from workers.errors import BadRequest, InvalidModel, ModelNotFound
from workers.hub.options import HubOptions
from workers.placement.source import Script
from workers.spec import Command

ARRAY_HANDLER = "array_handler"  # For a file of weights that comes with no handler.


class NoPreview(Exception):
    """A look at this model's documents would cost as much as opening it."""


@dataclass(frozen=True)
class ModelFiles:
    folder: Path
    manifest: Manifest
    handler: str = ""  # Set by a source that has put the declared handler in terms of `folder`.
    # Fields of the spec that the source suggests. They beat the server's settings, and lose to the model's.
    defaults: dict[str, Any] = field(default_factory=dict)
    command: Command | None = None  # Set if another engine serves the model.


@dataclass(kw_only=True)
class Opener:
    """Gets one model's files onto the disk, and owns what that leaves there. All of it blocks."""

    settings: Settings
    scratch: Scratch
    from_api: bool = False  # Then it may leave the store only for what allowed_urls lists.
    at_startup: bool = False
    checkpoint: Checkpoint = keep_going
    cleanup: contextlib.ExitStack = field(default_factory=contextlib.ExitStack)
    copy: StoreCopy | None = None  # The fetched archive in the store, if this model owns one.
    part_of: "Opener | None" = None  # That of the workflow whose folder this model is served from.
    partial: bool = False  # Its folders hold only a model's documents.
    _download: Path | None = field(default=None, init=False)  # What `download_only` fetched.
    _restorers: list[Callable[[bool], bool]] = field(default_factory=list, init=False)
    _times_remade: int = field(default=0, init=False)
    _mutex: threading.Lock = field(default_factory=threading.Lock, init=False)

    def open(self, declared: ModelSettings) -> ModelFiles:
        urls.check_form(declared.url or "")
        if files := _open_engine(self, declared):
            return files
        if not self.from_api and declared.url:
            in_store = os.path.join(self.settings.model_store or "", declared.url)
            declared = _as_loose(declared.model_copy(update={"url": in_store})) or declared
        if declared.url and (declared.weights or declared.model_file):
            raise InvalidModel("A model with a url has its own weights and model_file; give one or the other")
        try:
            if not (url := declared.url):
                return _open_loose(self, declared)
            if urls.is_remote(url):
                return _packaged(self.fetch(url))
            return (_open_hub if url.startswith(hub.PREFIX) else _open_local)(self, declared)
        except OSError as error:
            raise InvalidModel(f"Cannot open {urls.public_url(target_of(declared))}: {error}") from None

    def close(self, *, for_good: bool) -> None:
        """Remove the files. Unless `for_good`, a fetched archive stays in the store for the next start."""
        with self._mutex:
            self.cleanup.close()
        if self.copy and for_good:
            self.copy.delete()
        elif self.copy:
            self.copy.release()
        self.copy = None

    @property
    def times_remade(self) -> int:
        """How often a whole folder had vanished and was made again, whoever found that. It does not block."""
        return self._times_remade + (self.part_of.times_remade if self.part_of else 0)

    def restore(self, thorough: bool) -> None:
        """Put back the files that have vanished. A quick look may miss some."""
        with self._mutex:
            self.scratch.restore_copies()
            for restorer in list(self._restorers):
                self._times_remade += restorer(thorough)
        if self.part_of:
            self.part_of.restore(thorough)

    def on_restore(self, restorer: Callable[[bool], bool]) -> None:
        """`restorer` returns whether a whole folder had vanished."""
        self._restorers.append(restorer)
        self.cleanup.callback(self._restorers.remove, restorer)

    def new_folder(
        self, fill: Callable[[Path], object], again: Callable[[Path], object] | None = None
    ) -> Path:
        """A scratch folder with what `fill` puts there. If that vanishes, `again` or `fill` makes it anew."""
        fill(folder := self.scratch.new_folder(self.cleanup))
        self.on_restore(self.scratch.restorer(folder, again or fill))
        return folder

    def unpack(self, archive: Path) -> Path:
        original = _size_and_time(archive)

        def again(folder: Path) -> None:
            if _size_and_time(archive) != original:
                raise _changed(archive)
            self._unpack(archive, folder, keep_going)

        return self.new_folder(lambda folder: self._unpack(archive, folder, self.checkpoint), again)

    def fetch(self, url: str) -> Path:
        """Download an archive and unpack it."""
        self.check_allowed(url)

        def again(folder: Path) -> None:
            kept = self.copy.path if self.copy and self.copy.is_ours() else None
            with contextlib.nullcontext(kept) if kept else self._downloaded(url, keep_going) as archive:
                if _digest(archive) != original:
                    raise _changed(archive)
                self._unpack(archive, folder, keep_going)

        with self._downloaded(url, self.checkpoint) as archive:
            original = _digest(archive)
            folder = self.new_folder(lambda folder: self._unpack(archive, folder, self.checkpoint), again)
            self._keep(archive)
        return folder

    def download_only(self, url: str) -> Path:
        """Download an archive now, while its URL's signature holds, for a later `fetch` to unpack."""
        self.check_allowed(url)
        with self._downloaded(url, self.checkpoint) as archive:
            self._keep(archive)
            if self.copy is None:
                archive = archive.rename(self.scratch.new_folder(self.cleanup) / archive.name)
        self._download = self.copy.path if self.copy else archive
        return self._download

    def _keep(self, archive: Path) -> None:
        if self.from_api and self.settings.model_store and self.copy is None:
            self.copy = keep_copy(archive, self.settings.model_store)

    @contextlib.contextmanager
    def _downloaded(self, url: str, checkpoint: Checkpoint) -> Iterator[Path]:
        if self._download and self._download.exists():
            yield self._download
            return
        from app.sources.download import download  # httpx would add a tenth of a second to every start.

        with contextlib.ExitStack() as temporary:
            path = self.scratch.new_folder(temporary) / urls.file_name(url)
            download(url, path, self.settings, self._may_fetch, checkpoint)
            yield path

    def check_allowed(self, url: str) -> None:
        if not self._may_fetch(url):
            raise urls.not_allowed(url)

    def locate(self, target: str) -> Path:
        """The file or folder that a name in the store, an absolute path or a file: URL stands for."""
        path = self._allowed_path(target)
        if not (path.is_dir() or path.is_file()):
            raise InvalidModel(f"{path.name} is neither a file nor a folder")
        if self.at_startup and (copy := StoreCopy(path)).is_ours() and copy.claim():
            self.copy = copy  # Fetched before the restart, and still to go when its owner does.
        return path

    def _unpack(self, archive: Path, folder: Path, checkpoint: Checkpoint, *only: str) -> None:
        # Several formats are zips or tars too, and an archive may have any name.
        if (other := formats.format_of(archive)) and not peek_manifest(archive).document:
            raise InvalidModel(other.explain(archive.name))
        limits = Limits(self.settings.max_archive_size, self.settings.max_archive_entries)
        unpack(archive, folder, limits, checkpoint, only)

    def _allowed_path(self, target: str) -> Path:
        store = self.settings.model_store
        path = _path_in(target) if urls.is_url(target) else Path(target)
        if self.from_api and ".." in path.parts:
            raise ModelNotFound(f"A url may not contain '..': {urls.public_url(target)}")
        if not path.is_absolute():
            if store is None:
                raise ModelNotFound(f"Cannot look for {target}: no model_store is configured")
            if not path.parts or not os.path.exists(store / path):
                raise ModelNotFound(f"{target} is not in the model store")
            return store / path
        allowed = (
            (store and path.is_relative_to(store))
            or (self.settings.allow_absolute_paths and not urls.is_url(target) and os.path.isdir(path))
            or self._may_fetch(path.as_uri())
        )
        if allowed and os.path.exists(path):
            return path
        if store and not urls.is_url(target) and os.path.isfile(store / path.name):
            return store / path.name  # TorchServe only ever looks there, so its scripts have stale paths.
        raise ModelNotFound(f"{path} does not exist") if allowed else urls.not_allowed(target)

    def _may_fetch(self, url: str) -> bool:
        return not self.from_api or urls.is_allowed(url, self.settings.allowed_urls)


def target_of(declared: ModelSettings) -> str:
    program = Path(declared.command[0]).name if declared.command else ""
    return declared.url or declared.handler or str(declared.weights or program)


def fallback_name(declared: ModelSettings) -> str:
    """What to call a model when no manifest names it."""
    if declared.name:
        return declared.name
    if declared.command:
        return target_of(declared)
    if (url := declared.url or "").startswith(hub.PREFIX):
        return url.removeprefix(hub.PREFIX).partition("@")[0].rpartition("/")[2]
    declared = _as_loose(declared) or declared
    if declared.url:
        return stem(Path(unquote(urls.public_url(declared.url))).name).removesuffix(".gguf")
    handler = Path((declared.handler or "").partition(":")[0])
    if handler.suffix != ".py" and declared.weights:
        return declared.weights.stem
    return handler.parent.name if handler.stem == "handler" else handler.stem


def legal_name(text: str) -> str:
    """A file may be called what a model may not."""
    return re.sub(r"^[.-]|[^\w.-]", "_", text, flags=re.ASCII)


def _size_and_time(archive: Path) -> tuple[int, int]:
    return archive.stat().st_size, archive.stat().st_mtime_ns


def _digest(download: Path) -> bytes:
    """A download is a new file each time, so only its content can show that it is the same."""
    with download.open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()


def _changed(archive: Path) -> InvalidModel:
    """A name and version must keep meaning the same model."""
    return InvalidModel(f"{archive.name} has changed since it was unpacked; register the model again")


def _as_loose(declared: ModelSettings) -> ModelSettings | None:
    """A url that is a handler's file or a model's, as the `handler` or `weights` that it stands for."""
    url = declared.url or ""
    if urls.is_url(url) or not os.path.isfile(url):
        return None
    if url.endswith(".py") and not declared.handler:
        return declared.model_copy(update={"url": None, "handler": url})
    if url.lower().endswith(folders.MODEL_SUFFIXES) and not declared.weights:
        return declared.model_copy(update={"url": None, "weights": Path(url)})
    return None


def _path_in(url: str) -> Path:
    parts = urlsplit(url)
    if parts.scheme != "file":
        raise BadRequest(f"Cannot fetch {parts.scheme}:// URLs; use https://, http:// or file://")
    path = unquote(parts.path)
    if parts.netloc not in ("", "localhost") or not path.startswith("/") or "\0" in path:
        raise BadRequest(f"{urls.public_url(url)} must be file:/// and then an absolute path")
    return Path(path)


def _packaged(folder: Path) -> ModelFiles:
    root = content_root(folder.resolve(), MANIFEST_FOLDER)
    return ModelFiles(root, read_manifest(root))


def _open_engine(opener: Opener, declared: ModelSettings) -> ModelFiles | None:
    """None unless another engine is to serve it. Its folder is an empty one, as a hub model's is."""
    settings, given = opener.settings, declared.engine_settings
    if opener.from_api:
        if given:
            raise InvalidModel(f"An engine's {given[0]} is taken only from the configuration")
        return None
    path = Path(settings.model_store or "", declared.url) if declared.url else declared.weights
    path = path if path and os.path.exists(path) else None
    if engine := engines.engine_for(declared, path):
        command = engines.written_command(engine, declared, path, settings)
    elif declared.command:
        command = engines.given_command(declared, settings)
    elif given:
        raise InvalidModel(f"{given[0]} is for an engine, and {target_of(declared)} has none")
    else:
        return None
    defaults = engines.defaults(settings, is_vllm=command.program == "vllm")
    return ModelFiles(opener.new_folder(lambda _: None), Manifest(), engines.HANDLER, defaults, command)


def _open_local(opener: Opener, declared: ModelSettings) -> ModelFiles:
    """A folder is served in place, and an archive from the scratch folder."""
    path = opener.locate(target_of(declared))
    has_handler = declared.handler or opener.settings.default_service_handler
    if not has_handler and path.is_dir() and (files := _open_unpacked(opener, declared, path)):
        return files
    files = _packaged(path if path.is_dir() else opener.unpack(path))
    # TorchServe reads no file that a manifest does not name, and a workflow's folder is not a model's.
    is_bare = path.is_dir() and not files.manifest.document and not (files.folder / "WAR-INF").exists()
    if is_bare and not isinstance(opener.settings, TorchServeSettings):
        return ModelFiles(files.folder, folders.documents_in(files.folder))
    return files


def _open_unpacked(opener: Opener, declared: ModelSettings, path: Path) -> ModelFiles | None:
    """A folder that has no manifest, and is a hub model or has a handler."""
    folder = content_root(path, MANIFEST_FOLDER)
    if (folder / MANIFEST_FOLDER).exists():
        return None
    # A model from the hub may come with another program's handler.py.
    if not (script := Script(folder / folders.HANDLER)).defines_handler():
        if is_saved_model(folder):
            check_pulled(folder)
            return _hub_model(opener, hub.SavedModel(folder.name, folder), hub.options_of(declared))
        if script.mentions(formats.ENDPOINT_HANDLER) and (other := formats.explain(folder, folder.name)):
            raise InvalidModel(other)
    fields = folders.describe_folder(folder)
    return ModelFiles(folder.resolve(), _as_if_packed(declared, fields)) if fields else None


def _as_if_packed(declared: ModelSettings, fields: dict[str, Any]) -> Manifest:
    """The manifest that packing would give a model that has none."""
    model = {"modelName": legal_name(fallback_name(declared)), "modelVersion": declared.version or "1.0"}
    model |= {key: value for key, value in fields.items() if value}
    return Manifest.from_document({"runtime": "python", "model": model})


def _open_hub(opener: Opener, declared: ModelSettings) -> ModelFiles:
    opener.check_allowed(url := target_of(declared))
    if declared.handler:
        raise InvalidModel(f"{url} takes no handler; a handler of your own can load the model itself")
    options = hub.options_of(declared)
    return _hub_model(opener, hub.fetch(url, options, opener.settings, opener.checkpoint), options)


def _hub_model(opener: Opener, saved: hub.SavedModel, options: HubOptions) -> ModelFiles:
    """Its folder is an empty one, since serving from `saved` would put the repository's code on the path."""
    base = adapters.base_of(opener, saved, options)
    if base is None:
        task = detect_task(saved.label, saved.folder, saved.tag, options.task)
    else:
        task = adapters.task_on(base, saved, options.task)
    defaults = hub.defaults_for(saved.folder, task, options)
    defaults["adapters"] = adapters.listed_adapters(opener, saved, options)
    if base is not None:
        defaults |= {"base_model": base.folder, "weights_dir": adapters.weights_dir(opener, base, options)}
    return ModelFiles(opener.new_folder(lambda _: None), Manifest(), hub.handler_for(task), defaults)


def _open_loose(opener: Opener, declared: ModelSettings) -> ModelFiles:
    """A handler and its weights, served where they are."""
    if opener.from_api or not (declared.handler or declared.weights):
        raise InvalidModel("A model needs a url, or in the configuration a handler or weights")
    module, colon, entry = (declared.handler or ARRAY_HANDLER).partition(":")
    script = Path(module) if module.endswith(".py") or "/" in module else None
    given = [path for path in (script, declared.model_file, declared.weights) if path]
    if not given:
        raise InvalidModel(f"The handler {module!r} needs weights or a model_file, or must be a .py file")
    for path in given:
        if not path.is_absolute() or not path.exists():
            raise ModelNotFound(f"{path} does not exist" if path.is_absolute() else f"{path} is not absolute")
    is_alone = not (declared.handler or declared.model_file)
    if is_alone and (found := formats.format_of(given[0])) and found not in (formats.PYTORCH, formats.ONNX):
        raise InvalidModel(found.explain(given[0].name))
    folder = given[0].parent.resolve()
    if declared.model_file and declared.model_file.parent.resolve() != folder:
        raise InvalidModel(f"{declared.model_file} must be in the handler's folder, {folder}")
    handler = f"{script.name if script else module}{colon}{entry}"
    beside = folders.documents_in(folder)
    model = {
        "handler": handler,
        "serializedFile": declared.weights and _seen_from(folder, declared.weights),
        "modelFile": declared.model_file and declared.model_file.name,
        "configFile": beside.config_file,
        # Unless asked to install it, this may well be a whole project's list, which the model need not meet.
        "requirementsFile": script and opener.settings.install_py_dep_per_model and beside.requirements_file,
    }
    return ModelFiles(folder, _as_if_packed(declared, model), handler)


def _seen_from(folder: Path, path: Path) -> str:
    """Handlers join this to the model's folder, which works for an absolute path too."""
    return path.name if path.parent.resolve() == folder else str(path)
