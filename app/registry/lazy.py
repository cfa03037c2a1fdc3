"""A lazy model is listed from its manifest, and opened by its first request. All of it blocks."""

import contextlib
import os
import zipfile
from pathlib import Path, PurePosixPath

from app.archives import formats
from app.archives.folders import HANDLER
from app.archives.manifest import MANIFEST_FOLDER, Manifest, read_manifest
from app.archives.unpack import content_root
from app.config.settings import ModelSettings
from app.registry.resolve import Resolved, resolve, with_requirements
from app.sources.hub import describe as hub
from app.sources.hub.files import is_adapter
from app.sources.opener import ModelFiles, NoPreview, Opener
from workers.errors import InvalidModel, ServingError


def resolve_for_listing(declared: ModelSettings, opener: Opener) -> Resolved:
    """As `resolve`, except that a lazy model's archive stays packed."""
    if declared.lazy is not False:
        previewer = Previewer(opener, is_lazy=declared.lazy or opener.settings.lazy)
        try:
            with previewer.cleanup, contextlib.suppress(NoPreview):
                if (listed := resolve(declared, previewer)).spec.lazy:
                    return listed
        except ServingError:
            if previewer.is_lazy:  # Any other model is opened below, which gives the better error.
                raise
    return resolve(declared, opener)


def open_listed(listed: Resolved, declared: ModelSettings, opener: Opener) -> Resolved:
    """Unpack the model and install its requirements. A failure removes what it had put on the disk."""
    earlier = opener.cleanup.pop_all()
    try:
        resolved = resolve(declared, opener) if listed.partial else listed
        if resolved.spec.version != listed.spec.version:
            raise InvalidModel(
                f"Its archive now holds version {resolved.spec.version}; register the model again"
            )
        return with_requirements(resolved, opener)
    except BaseException:
        opener.cleanup.close()
        raise
    finally:
        opener.cleanup.callback(earlier.close)


class Previewer(Opener):
    """Its folders hold only the manifest and model-config.yaml. What it fetches stays with `real`."""

    def __init__(self, real: Opener, *, is_lazy: bool) -> None:
        """Unless the settings say that the model `is_lazy`, only a zip's index is worth a look."""
        names = "settings", "scratch", "from_api", "at_startup", "checkpoint"
        super().__init__(partial=True, **{name: getattr(real, name) for name in names})
        self.real, self.is_lazy = real, is_lazy

    def open(self, declared: ModelSettings) -> ModelFiles:
        if not declared.url or (declared.url.startswith(hub.PREFIX) and not self.is_lazy):
            raise NoPreview
        if declared.engine_settings or formats.GGUF.fits(Path(self.settings.model_store or "", declared.url)):
            raise NoPreview  # Opening an engine's model fetches and unpacks nothing.
        if declared.url.startswith(hub.PREFIX):
            self.check_allowed(declared.url)
        elif self.is_lazy and self._may_need_the_hub(declared):
            self.real.locate(declared.url)
        else:
            return super().open(declared)
        options, folder = hub.options_of(declared), self.scratch.new_folder(self.cleanup)
        listed = {"adapters": dict.fromkeys(options.adapters, folder)}  # A request for one wakes the model.
        if not (task := options.task):  # Only the download will tell its task, and with it the handler.
            return ModelFiles(folder, Manifest(), "workers.hub.task", listed)
        defaults = hub.defaults_for(None, task, options) | listed
        return ModelFiles(folder, Manifest(), hub.handler_for(task), defaults)

    def _may_need_the_hub(self, declared: ModelSettings) -> bool:
        """Whether it is a folder here whose base or adapters are elsewhere."""
        folder, table = Path(self.settings.model_store or "", declared.url or ""), declared.config.get("hub")
        if declared.handler or self.settings.default_service_handler or not os.path.isdir(folder):
            return False
        if any(os.path.exists(folder / name) for name in (HANDLER, MANIFEST_FOLDER)):
            return False
        return is_adapter(folder) or (isinstance(table, dict) and "adapters" in table)

    def locate(self, target: str) -> Path:
        path = self.real.locate(target)
        if path.is_dir() or not (self.is_lazy or zipfile.is_zipfile(path)):
            raise NoPreview
        return path

    def fetch(self, url: str) -> Path:
        if not self.is_lazy:
            raise NoPreview
        return self.unpack(self.real.download_only(url))

    def unpack(self, archive: Path) -> Path:
        folder = self._documents(archive, "model-config.yaml")
        root = content_root(folder, MANIFEST_FOLDER)
        if (named := read_manifest(root).config_file) and not (root / named).exists():
            folder = self._documents(archive, PurePosixPath(named).name)
            if not (content_root(folder, MANIFEST_FOLDER) / named).exists():
                raise NoPreview  # It is missing, or a link to another of the archive's files.
        return folder

    def _documents(self, archive: Path, config_name: str) -> Path:
        folder = self.scratch.new_folder(self.cleanup)
        self._unpack(archive, folder, self.checkpoint, "MANIFEST.json", config_name)
        return folder
