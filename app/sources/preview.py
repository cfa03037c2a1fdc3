"""Read what a model says about itself without unpacking it, which is all that listing a lazy one needs."""

import contextlib
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from app.archives.manifest import MANIFEST_FOLDER, Manifest, read_manifest
from app.archives.unpack import content_root, unpack
from app.config.settings import ModelSettings
from app.sources.hub import describe as hub
from app.sources.opener import ModelFiles, Opener


class NoPreview(Exception):
    """A look at this model would cost as much as opening it."""


@dataclass(kw_only=True)
class Previewer(Opener):
    """Its folders hold only the manifest and model-config.yaml. What it fetches stays with `real`."""

    real: Opener
    is_lazy: bool  # Unless the archive says otherwise. Without that, only a zip's index is worth a look.
    partial: bool = True

    def open(self, declared: ModelSettings) -> ModelFiles:
        if not declared.url or (declared.url.startswith(hub.PREFIX) and not self.is_lazy):
            raise NoPreview
        if not declared.url.startswith(hub.PREFIX):
            return super().open(declared)
        self.check_allowed(declared.url)
        options, folder = hub.options_of(declared), self.scratch.new_folder(self.cleanup)
        if not (task := options.task):  # Only the download will tell its task, and with it the handler.
            return ModelFiles(folder, Manifest(), "workers.hub.task")
        return ModelFiles(folder, Manifest(), hub.handler_for(task), hub.defaults_for(None, task, options))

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
        unpack(archive, folder, self.limits, self.checkpoint, only=("MANIFEST.json", config_name))
        return folder


@contextlib.contextmanager
def previewing(opener: Opener, *, is_lazy: bool) -> Iterator[Opener]:
    """An opener whose folders last only for the block. NoPreview ends the block quietly."""
    names = ("settings", "scratch", "from_api", "at_startup", "checkpoint")
    previewer = Previewer(real=opener, is_lazy=is_lazy, **{name: getattr(opener, name) for name in names})
    with previewer.cleanup, contextlib.suppress(NoPreview):
        yield previewer
