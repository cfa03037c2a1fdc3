"""The files that a model is made of, and whether they have changed. All of it blocks."""

import contextlib
import os
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from app.archives.folders import MODEL_SUFFIXES, needs_of, scripts_of
from app.archives.manifest import FILE_FIELDS, MANIFEST_PATH
from app.config.settings import ModelSettings
from app.sources import urls
from workers.handling.discovery import handler_module
from workers.placement.source import Script
from workers.spec import ModelSpec

Stamp = tuple[int, int, int] | None  # Time of change, size and inode; None for a file that is not there.

_DOCUMENTS = ("model-config.yaml", "index_to_name.json", MANIFEST_PATH)
_WEIGHTS_NAME = re.compile(r"[^\n{}]{1,200}\.(pt|pth|pt2|onnx|safetensors|bin|ckpt)")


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
    origin = origin_of(declared.url, store)
    if declared.url and not (origin and spec.model_dir.is_relative_to(_folder_served(origin))):
        return files_at(_contents(origin) if origin else [])  # It is served from a copy.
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
    return path if url and path.is_absolute() and not (urls.is_url(url) or url.startswith("hf:")) else None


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
