"""Write an archive in one of torch-model-archiver's four formats: all of it, or nothing."""

import contextlib
import enum
import re
import shutil
import tarfile
import tempfile
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path, PurePosixPath

from app.archives.contents import Entries, PackError
from app.archives.manifest import MANIFEST_PATH, peek_manifest


class Format(enum.StrEnum):
    default = "default"
    zip_store = "zip-store"
    tgz = "tgz"
    no_archive = "no-archive"


_SUFFIXES = {Format.default: ".mar", Format.zip_store: ".mar", Format.tgz: ".tar.gz", Format.no_archive: ""}


def destination_for(name: str, version: str, folder: Path, form: Format, *, force: bool) -> Path:
    """`NAME.mar`, or `NAME-VERSION.mar` where that keeps another version from being replaced."""
    path = folder / f"{name}{_SUFFIXES[form]}"
    beside = folder / f"{name}-{re.sub(r'[^A-Za-z0-9_.+-]', '_', version)}{_SUFFIXES[form]}"
    holds_another = path.exists() and peek_manifest(path).version not in ("", version)
    if beside.exists() and (held := peek_manifest(beside)) and (held.name, held.version) == (name, version):
        path = beside
    elif holds_another and not force:
        if beside.exists():
            raise PackError(f"{path} and {beside} hold other models; choose another --export-path")
        path = beside
    if path.exists() and not force:
        raise PackError(f"{path} already exists; use --force to replace it")
    if path.is_dir() and any(path.iterdir()) and not (path / MANIFEST_PATH).exists():
        raise PackError(f"{path} is a folder that is not a packed model, so --force will not replace it")
    return path


def write_archive(entries: Entries, destination: Path, form: Format) -> None:
    destination.parent.mkdir(parents=True, exist_ok=True)
    # Hidden, so that a server that loads the whole store never sees half an archive.
    with tempfile.TemporaryDirectory(prefix=".pack-", dir=destination.parent) as staging:
        draft = Path(staging, destination.name)
        with _adding_to(draft, form) as add:
            for name, source in entries.items():
                if isinstance(source, bytes):
                    Path(staging, ".entry").write_bytes(source)
                add(source if isinstance(source, Path) else Path(staging, ".entry"), name)
        if destination.is_dir():
            destination.rename(Path(staging, ".replaced"))
        draft.replace(destination)


@contextlib.contextmanager
def _adding_to(path: Path, form: Format) -> Iterator[Callable[[Path, PurePosixPath], object]]:
    """Yield a function that adds a file under a name."""

    def copy(source: Path, name: PurePosixPath) -> None:
        (path / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(source, path / name)

    if form is Format.no_archive:
        yield copy
    elif form is Format.tgz:
        with tarfile.open(path, "w:gz", dereference=True, compresslevel=6) as tar:
            yield lambda source, name: tar.add(source, f"{path.name.removesuffix('.tar.gz')}/{name}")
    else:
        compression = zipfile.ZIP_DEFLATED if form is Format.default else zipfile.ZIP_STORED
        with zipfile.ZipFile(path, "w", compression, strict_timestamps=False) as archive:
            yield archive.write
