"""Where a model's files come from. To serve a new kind of target, add a row to SOURCES."""

import contextlib
import os
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import unquote, urlsplit

from app.archives.manifest import MANIFEST_FOLDER, Manifest, read_manifest
from app.archives.unpack import Checkpoint, Limits, content_root, keep_going, unpack
from app.config.settings import ModelSettings, Settings
from app.sources import urls
from app.sources.download import download
from app.sources.hub import describe as hub
from app.sources.hub.tasks import is_saved_model
from app.sources.progress import transferring
from app.sources.scratch import Scratch
from app.sources.store import StoreCopy, keep_copy, stem
from workers.errors import BadRequest, InvalidModel, ModelNotFound

MODEL_SUFFIXES = (".pt", ".pth", ".pt2", ".onnx", ".safetensors")
ARRAY_HANDLER = "array_handler"  # For such a file when it comes with no handler.


@dataclass(frozen=True)
class ModelFiles:
    folder: Path
    manifest: Manifest
    handler: str = ""  # Set by a source that has put the declared handler in terms of `folder`.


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

    def open(self, declared: ModelSettings) -> ModelFiles:
        urls.check_form(declared.url or "")
        if not self.from_api and declared.url:
            in_store = os.path.join(self.settings.model_store or "", declared.url)
            declared = _as_loose(declared.model_copy(update={"url": in_store})) or declared
        if declared.url and (declared.weights or declared.model_file):
            raise InvalidModel("A model with a url has its own weights and model_file; give one or the other")
        source = next(source for source in SOURCES if source.matches(declared))
        try:
            return source.open(self, declared)
        except OSError as error:
            raise InvalidModel(f"Cannot open {urls.public_url(target_of(declared))}: {error}") from None

    def close(self, *, for_good: bool) -> None:
        """Remove the files. Unless `for_good`, a fetched archive stays in the store for the next start."""
        self.cleanup.close()
        if self.copy and for_good:
            self.copy.delete()
        elif self.copy:
            self.copy.release()
        self.copy = None

    def fetch(self, url: str, use: Callable[[Path], Path]) -> Path:
        """Call `use` with the file at `url`, and return its result."""
        self.check_allowed(url)
        with contextlib.ExitStack() as temporary:
            path = self.scratch.new_folder(temporary) / urls.file_name(url)
            transfer = temporary.enter_context(transferring(path.name))

            def checkpoint() -> None:
                transfer.advance(path.stat().st_size - transfer.done)
                self.checkpoint()

            download(
                url,
                path,
                may_fetch=self._may_fetch,
                max_bytes=self.settings.max_archive_size,
                timeout_s=self.settings.download_timeout,
                checkpoint=checkpoint,
            )
            result = use(path)
            if self.from_api and self.settings.model_store:
                self.copy = keep_copy(path, self.settings.model_store)
        return result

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

    def unpack(self, archive: Path) -> Path:
        folder = self.scratch.new_folder(self.cleanup)
        limits = Limits(self.settings.max_archive_size, self.settings.max_archive_entries)
        unpack(archive, folder, limits, self.checkpoint)
        return folder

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
    return declared.url or declared.handler or str(declared.weights or "")


def fallback_name(declared: ModelSettings) -> str:
    """What to call a model that neither its declaration nor a manifest names."""
    if (url := declared.url or "").startswith(hub.PREFIX):
        return url.removeprefix(hub.PREFIX).partition("@")[0].rpartition("/")[2]
    declared = _as_loose(declared) or declared
    if declared.url:
        return stem(Path(unquote(urls.public_url(declared.url))).name)
    handler = Path((declared.handler or "").partition(":")[0])
    if handler.suffix != ".py" and declared.weights:
        return declared.weights.stem
    return handler.parent.name if handler.stem == "handler" else handler.stem


def legal_name(text: str) -> str:
    """A file may be called what a model may not."""
    return re.sub(r"^[.-]|[^\w.-]", "_", text, flags=re.ASCII)


def _as_loose(declared: ModelSettings) -> ModelSettings | None:
    """A url that is a handler's file or a model's, as the `handler` or `weights` that it stands for."""
    url = declared.url or ""
    if urls.is_url(url) or not os.path.isfile(url):
        return None
    if url.endswith(".py") and not declared.handler:
        return declared.model_copy(update={"url": None, "handler": url})
    if url.lower().endswith(MODEL_SUFFIXES) and not declared.weights:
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


def _open_remote(opener: Opener, declared: ModelSettings) -> ModelFiles:
    return _packaged(opener.fetch(target_of(declared), opener.unpack))


def _open_local(opener: Opener, declared: ModelSettings) -> ModelFiles:
    """A folder is served in place, and an archive from the scratch folder."""
    path = opener.locate(target_of(declared))
    has_handler = declared.handler or opener.settings.default_service_handler
    if not has_handler and is_saved_model(path) and not (path / MANIFEST_FOLDER).exists():
        folder = opener.scratch.new_folder(opener.cleanup)
        return ModelFiles(folder, hub.describe(path.name, path, None, hub.options_of(declared), folder))
    return _packaged(path if path.is_dir() else opener.unpack(path))


def _open_hub(opener: Opener, declared: ModelSettings) -> ModelFiles:
    opener.check_allowed(url := target_of(declared))
    if declared.handler:
        raise InvalidModel(f"{url} takes no handler; a handler of your own can load the model itself")
    options = hub.options_of(declared)
    saved, task = hub.fetch(url, options, opener.settings, opener.checkpoint)
    folder = opener.scratch.new_folder(opener.cleanup)
    return ModelFiles(folder, hub.describe(url, saved, task, options, folder))


def _open_loose(opener: Opener, declared: ModelSettings) -> ModelFiles:
    """A handler and its weights, served where they are under the manifest that packing would give them."""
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
    folder = given[0].parent.resolve()
    if declared.model_file and declared.model_file.parent.resolve() != folder:
        raise InvalidModel(f"{declared.model_file} must be in the handler's folder, {folder}")
    handler = f"{script.name if script else module}{colon}{entry}"
    model = {
        "modelName": declared.name or legal_name(fallback_name(declared)),
        "modelVersion": declared.version or "1.0",
        "handler": handler,
        "serializedFile": declared.weights and _seen_from(folder, declared.weights),
        "modelFile": declared.model_file and declared.model_file.name,
        "configFile": (folder / "model-config.yaml").is_file() and "model-config.yaml",
    }
    document = {"runtime": "python", "model": {key: value for key, value in model.items() if value}}
    return ModelFiles(folder, Manifest.from_document(document), handler)


def _seen_from(folder: Path, path: Path) -> str:
    """Handlers join this to the model's folder, which works for an absolute path too."""
    return path.name if path.parent.resolve() == folder else str(path)


@dataclass(frozen=True)
class Source:
    matches: Callable[[ModelSettings], bool]
    open: Callable[[Opener, ModelSettings], ModelFiles]


SOURCES = [  # The first match wins.
    Source(lambda declared: not declared.url, _open_loose),
    Source(lambda declared: urls.is_remote(target_of(declared)), _open_remote),
    Source(lambda declared: target_of(declared).startswith(hub.PREFIX), _open_hub),
    Source(lambda declared: True, _open_local),
]
