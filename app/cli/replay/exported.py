"""A failure as one file: a zip of `failure.json`, the `requests`, and perhaps the `model`, itself a zip.

The file may come from anyone. Reading it parses JSON and runs nothing, and no name in it becomes a path.
"""

import contextlib
import io
import json
import os
import tempfile
import zipfile
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO, Any, Literal

from pydantic import BaseModel

from app.archives.bounded import CHUNK_BYTES, BadArchive, ZipSource
from app.archives.contents import Contents, Entries, PackError
from app.archives.manifest import MANIFEST_PATH
from app.archives.unpack import Limits, unpack
from app.archives.write import Format, write_archive
from app.cli.replay.case import Case, NotTried
from app.cli.replay.target import SOURCE, Target
from app.config.validate import first_problem
from app.failures.kept import MAX_BATCH_BYTES, Kept
from app.failures.stored import StoredFailure
from app.registry.resolve import Resolved
from workers.errors import InvalidModel

FORMAT = 1
SUFFIX = ".replay"
MAX_DOCUMENT_BYTES = 2**20
MAX_REQUEST_BYTES = 2 * MAX_BATCH_BYTES  # With room for their headers as JSON.
MODEL_LIMITS = Limits(max_bytes=2 * 2**30, max_entries=10_000)
_WITHOUT = "To leave it out, add --without-model"
_DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, BadArchive, NotImplementedError, RuntimeError)


class _Document(BaseModel):
    format: Literal[1]
    failure: StoredFailure
    has_model: bool = False
    handler: str = ""  # Within the model, where its manifest does not say.


@dataclass(frozen=True)
class Exported:
    file: Path
    case: Case
    has_model: bool
    handler: str

    @classmethod
    def read(cls, file: Path) -> "Exported":
        """Raises NotTried."""
        with _opened(file) as archive:
            found = json.loads(_member(archive, "failure.json", MAX_DOCUMENT_BYTES))
            if isinstance(found, dict) and (number := found.get("format")) != FORMAT:
                raise NotTried(
                    f"{file} has format {number!r:.20}, and this relight reads {FORMAT}; upgrade it"
                )
            document = _Document.model_validate(found)
            kept = Kept.from_bytes(_member(archive, "requests", MAX_REQUEST_BYTES))
            failure = document.failure
            failure.document(secrets=True)  # Its times must be ones that can be shown.
            if failure.origin is None or not (kept.requests or failure.kind == "load"):
                raise ValueError("it lacks its model's settings or its requests")
        return cls(file, Case(failure, failure.origin, [kept]), document.has_model, document.handler)

    def trusted(self, folder: Path) -> Case:
        """The case with the file's own copy of the model, which is unpacked into the empty `folder`."""
        if not self.has_model:
            return self.case
        packed, model = folder / f"the model in {self.file.name}"[:100], folder / "model"
        with _opened(self.file) as archive, packed.open("wb") as copy:
            _copy(archive, "model", copy, MODEL_LIMITS.max_bytes + 2**24)
        model.mkdir()
        try:
            unpack(packed, model, MODEL_LIMITS)
        except InvalidModel as error:
            raise NotTried(error.message) from None
        packed.unlink()
        origin = self.case.origin
        settings = {key: value for key, value in origin.settings.items() if key not in SOURCE}
        settings |= {"url": str(model)} | ({"handler": self.handler} if self.handler else {})
        return replace(self.case, origin=origin.model_copy(update={"settings": settings}))


def write(file: IO[bytes], case: Case, entries: Entries, handler: str) -> None:
    """With no `entries`, the file holds no model."""
    document = _Document(format=1, failure=case.failure, has_model=bool(entries), handler=handler)
    if len(text := json.dumps(document.model_dump(mode="json"), indent=2)) > MAX_DOCUMENT_BYTES:
        raise NotTried(f"Its settings take more than {MAX_DOCUMENT_BYTES} bytes")
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("failure.json", text)
        archive.writestr("requests", case.batches[0].to_bytes())
        if entries:
            with tempfile.TemporaryDirectory(prefix="relight-") as folder:
                write_archive(entries, packed := Path(folder, "model.zip"), Format.default)
                archive.write(packed, "model", zipfile.ZIP_STORED)


def model_files(
    model: Resolved, target: Target, destination: Path, state_dir: Path
) -> tuple[Entries, dict[Path, str]]:
    """What `relight pack` would take of the model, and what it would leave out. Raises NotTried."""
    spec, url = model.spec, target.declared.url
    folder, fields = spec.model_dir, model.manifest.fields
    contents = Contents(spec.name, spec.version, destination, keep_folders=False)
    module = spec.handler.partition(":")[0]
    script = folder / f"{module.removesuffix('.py')}.py"
    handler = str(script) if script.is_file() else module
    try:
        if spec.saved_model:
            contents.add_extra(str(spec.saved_model))
        elif url and not (os.path.isfile(url) and Path(url).parent.resolve() == folder):
            if not fields:
                contents.add_handler(handler)
            contents.add_folder(folder)
        else:  # A loose handler or file of weights lies among other things.
            contents.add_script(handler)
            for field in "serializedFile", "modelFile", "requirementsFile", "configFile":
                contents.add_named(field, folder / fields[field] if fields.get(field) else None)
            contents.add_extra(str(labels) if (labels := folder / "index_to_name.json").is_file() else "")
        entries, left_out = contents.finish("python"), contents.left_out
    except (PackError, InvalidModel, OSError) as error:
        raise NotTried(f"Cannot pack the model: {error}. {_WITHOUT}") from None
    if spec.saved_model:
        del entries[next(name for name in entries if str(name) == str(MANIFEST_PATH))]
    for name, source in list(entries.items()):  # These hold other clients' requests.
        if isinstance(source, Path) and (name.suffix == SUFFIX or source.resolve().is_relative_to(state_dir)):
            left_out[source] = "it may hold requests"
            del entries[name]
    size = sum(each.stat().st_size for each in entries.values() if isinstance(each, Path))
    if size > MODEL_LIMITS.max_bytes or len(entries) > MODEL_LIMITS.max_entries:
        raise NotTried(
            f"The model has {size:,} bytes in {len(entries):,} files, and the limits are "
            f"{MODEL_LIMITS.max_bytes:,} and {MODEL_LIMITS.max_entries:,}. {_WITHOUT}"
        )
    return entries, left_out


@contextlib.contextmanager
def _opened(file: Path) -> Iterator[zipfile.ZipFile]:
    try:
        with ZipSource(file, max_entries=3) as source, zipfile.ZipFile(source) as archive:
            yield archive
    except OSError as error:
        raise NotTried(f"Cannot read {file}: {error.strerror or error}") from None
    except (*_DAMAGE, ValueError, OverflowError) as error:  # A RecursionError is a RuntimeError.
        problem = first_problem(error)
        raise NotTried(f"{file} is damaged, or is not from `relight replay --export`: {problem}") from None


def _member(archive: zipfile.ZipFile, name: str, limit: int) -> bytes:
    _copy(archive, name, data := io.BytesIO(), limit)
    return data.getvalue()


def _copy(archive: zipfile.ZipFile, name: str, target: Any, limit: int) -> None:
    """What really comes out is counted, since headers can lie. Other compressions expand without a bound."""
    if name not in archive.namelist():
        raise BadArchive(f"it has no {name}")
    if archive.getinfo(name).compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise BadArchive(f"the compression of its {name} is not deflate")
    with archive.open(name) as source:
        while chunk := source.read(CHUNK_BYTES):
            if target.tell() + len(chunk) > limit:
                raise BadArchive(f"its {name} has more than {limit:,} bytes")
            target.write(chunk)
