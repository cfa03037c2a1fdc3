"""What shows that the input or the model is the same as when a run began. All of it blocks."""

import hashlib
import os
from collections.abc import Callable, Iterator
from pathlib import Path

from app.archives.folders import MAX_PATH_CHARS, MODEL_SUFFIXES
from app.archives.unpack import Checkpoint
from app.config.settings import ModelSettings
from app.registry.reload import files_of, modules_of, origin_of
from workers.placement.source import Script
from workers.spec import ModelSpec

Excluded = Callable[[Path], bool]

_BLOCK_BYTES = 2**20
_WEIGHTS = (*MODEL_SUFFIXES, ".bin", ".ckpt", ".gguf", ".joblib", ".pkl")
_LEFTOVERS = (".log", ".out", ".pid", ".lock", ".pyc", ".mar")


def digest_of(file: Path, checkpoint: Checkpoint) -> str:
    digest = hashlib.sha256()
    with file.open("rb", buffering=0) as opened:
        while block := opened.read(_BLOCK_BYTES):
            digest.update(block)
            checkpoint()
    return digest.hexdigest()


def files_under(folder: Path, above: tuple[Path, ...] = ()) -> Iterator[Path]:
    """In order of their names, without what is hidden. Links are followed, but not in a circle."""
    if (real := folder.resolve()) in above:
        return
    for name in sorted(os.listdir(folder)):
        if name.startswith(".") or name in ("__pycache__", "__MACOSX"):
            continue
        if not os.path.isdir(path := folder / name):
            yield path
        elif not os.path.exists(path / "pyvenv.cfg"):
            yield from files_under(path, (*above, real))


def model_digests(
    spec: ModelSpec, declared: ModelSettings, excluded: Excluded, checkpoint: Checkpoint
) -> dict[str, str]:
    """By the file's name within the model, since an archive is unpacked in a new place each time."""
    digests = {}
    for name, file in _model_files(spec, declared, excluded):
        if name not in digests and file.is_file():
            real = file.resolve()
            is_cached = real.parent.name == "blobs" and real.parent.parent.name.startswith("models--")
            # The hub's cache names each file for its content.
            digests[name] = real.name if is_cached else digest_of(file, checkpoint)
    return digests


def _model_files(spec: ModelSpec, declared: ModelSettings, excluded: Excluded) -> Iterator[tuple[str, Path]]:
    engines = {path.name: path for path in spec.command.files} if spec.command else {}
    for label, path in ({"": spec.saved_model, "base": spec.base_model} | spec.adapters | engines).items():
        if path is not None:
            for file in files_under(path) if path.is_dir() else [path]:
                if not (excluded(file) or file.name.endswith(_LEFTOVERS)):
                    yield str(label / file.relative_to(path)), file
    if spec.saved_model or spec.command:
        return
    root, scripts = spec.model_dir, [Script(module) for module in modules_of(spec)]
    read = {text for script in scripts for text in script.strings(written_files=False)}
    written = {text.lstrip("/") for script in scripts for text in script.strings() if text not in read}
    origin = origin_of(declared.url, None)
    if declared.url and not (origin and origin.is_file() and origin.resolve().parent == root):
        files = list(files_under(root))
    else:  # A loose handler or file of weights lies among other things.
        files = [*files_of(spec, declared, None).known, *_named(root, read)]
    for file in files:
        name = str(file.relative_to(root)) if file.is_relative_to(root) else file.name
        if not (name in written or name.endswith(_LEFTOVERS) or excluded(file)):
            yield name, file


def _named(root: Path, strings: set[str]) -> Iterator[Path]:
    """What the source names. Of a folder only weights count, since "data" may be both a key and a folder."""
    for text in sorted(strings):
        if len(text) > MAX_PATH_CHARS or not text.strip("/."):
            continue
        if text.endswith(_WEIGHTS) and os.path.isfile(root / text):
            yield root / text
        elif os.path.isfile(path := root / text.lstrip("/")):  # An f-string leaves a slash before the name.
            yield path
        elif os.path.isdir(path):
            yield from (file for file in sorted(path.iterdir()) if file.name.endswith(_WEIGHTS))
