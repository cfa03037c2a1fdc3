"""Read the documents that describe a model: MAR-INF/MANIFEST.json and model-config.yaml."""

import json
import os
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from app.archives.unpack import Limits, content_root, unpack
from app.config.files import UNICODE, decode_text, read_bytes
from app.config.settings import Settings
from workers.errors import InvalidModel

MANIFEST_FOLDER = "MAR-INF"
MANIFEST_PATH = f"{MANIFEST_FOLDER}/MANIFEST.json"
FILE_FIELDS = ("serializedFile", "modelFile", "configFile", "requirementsFile")

MAX_DOCUMENT_BYTES = 2**20
MAX_YAML_VALUES = 200_000  # With every alias expanded.
MAX_DEPTH = 64


@dataclass(frozen=True, kw_only=True)
class Manifest:
    """What the server needs from a manifest. A field that it lacks is empty."""

    document: dict[str, Any] | None = None  # As packed, for the handler. None if there is no manifest.
    runtime: str = "python"
    name: str = ""
    version: str = ""
    handler: str = ""
    config_file: str = ""
    requirements_file: str = ""

    @classmethod
    def from_document(cls, document: dict[str, Any]) -> "Manifest":
        model = document.get("model")
        if not isinstance(model, dict):
            raise InvalidModel('MANIFEST.json has no "model" object')
        return cls(
            document=document,
            runtime=check_runtime(_text(document, "runtime") or "python"),
            name=_text(model, "modelName"),
            version=_text(model, "modelVersion"),
            handler=_text(model, "handler"),
            config_file=_text(model, "configFile"),
            requirements_file=_text(model, "requirementsFile"),
        )

    @property
    def fields(self) -> dict[str, Any]:
        """Its "model" object."""
        return dict(self.document["model"]) if self.document else {}

    def missing_files(self, model_dir: Path) -> dict[str, str]:
        """The files that it names and `model_dir` lacks, by field."""
        named = {field: _text(self.fields, field) for field in FILE_FIELDS}
        return {field: name for field, name in named.items() if not os.path.exists(model_dir / name)}


def read_manifest(model_dir: Path) -> Manifest:
    path = model_dir / MANIFEST_PATH
    if not path.exists():
        return Manifest()
    document = read_json(path)
    model = document.get("model")
    if isinstance(model, dict) and isinstance(model.get("modelVersion"), float):
        # Written without quotes, where 1.10 must not become 1.1.
        model["modelVersion"] = json.loads(_read_bytes(path), parse_float=str)["model"]["modelVersion"]
    return Manifest.from_document(document)


def peek_manifest(archive: Path) -> Manifest:
    """The manifest of an archive in any format. It is empty if the archive cannot be read."""
    defaults = Settings()
    limits = Limits(defaults.max_archive_size, defaults.max_archive_entries)
    try:
        if archive.is_dir():
            return read_manifest(archive)
        with tempfile.TemporaryDirectory() as folder:
            unpack(archive, Path(folder), limits, only=["MANIFEST.json"])
            return read_manifest(content_root(Path(folder), MANIFEST_FOLDER))
    except InvalidModel:
        return Manifest()


def read_model_config(model_dir: Path, manifest: Manifest) -> dict[str, Any]:
    """Empty if there is none. `Manifest.missing_files` says whether there should have been."""
    path = file_inside(model_dir, manifest.config_file)
    return read_yaml(path) if manifest.config_file and os.path.exists(path) else {}


def check_runtime(runtime: str) -> str:
    if runtime.upper() == "LSP":
        raise InvalidModel("The runtime LSP is TorchServe's C++ backend, which relight does not have")
    if runtime.lower() not in ("python", "python3"):
        raise InvalidModel(f"The runtime must be python or python3, not {runtime!r}")
    return runtime.lower()


def file_inside(folder: Path, name: str) -> Path:
    """The path of a file that one of an archive's documents names."""
    if Path(name).is_absolute() or ".." in Path(name).parts or "\0" in name:
        raise InvalidModel(f"The path {name!r} leads outside the model's folder")
    return folder / name


def _read_bytes(path: Path, limit: int = MAX_DOCUMENT_BYTES) -> bytes:
    try:
        return read_bytes(path, limit)
    except OSError as error:
        raise InvalidModel(f"Cannot read {path.name}: {error.strerror}") from None


def read_text(path: Path) -> str:
    if (text := decode_text(data := _read_bytes(path), UNICODE)) is None:
        line = data.decode(errors="replace").partition("\ufffd")[0].count("\n") + 1
        raise InvalidModel(f"{path.name}, line {line}: this is not UTF-8; save the file as UTF-8")
    return text


def read_json(path: Path, limit: int = MAX_DOCUMENT_BYTES) -> dict[str, Any]:
    if not (data := _read_bytes(path, limit)).strip():
        raise InvalidModel(f"{path.name} is empty")
    try:
        return _checked(path, json.loads(data))
    except json.JSONDecodeError as error:
        raise InvalidModel(f"{path.name}, line {error.lineno}: not valid JSON: {error.msg}") from None
    except RecursionError:
        raise _too_deep(path) from None
    except ValueError as error:
        raise InvalidModel(f"{path.name} is not valid JSON: {error}") from None


def read_yaml(path: Path) -> dict[str, Any]:
    """A YAML mapping of plain data. An empty file is an empty mapping."""
    text = read_text(path)
    try:
        document = yaml.load(text, _BoundedLoader)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        problem = ", ".join(filter(None, [error.context, error.problem])) + _blank_hint(text, line)
        raise InvalidModel(f"{path.name}, line {line}: not valid YAML: {problem}") from None
    except RecursionError:
        raise _too_deep(path) from None
    except (yaml.YAMLError, ValueError, LookupError, AttributeError) as error:  # The rest: `!!int x`.
        raise InvalidModel(f"{path.name} is not valid YAML: {error}") from None
    return _checked(path, {} if document is None else document)


def _blank_hint(text: str, line: int) -> str:
    """These look like spaces, and YAML may stumble only on the line after."""
    for number, content in list(enumerate(text.split("\n"), 1))[max(0, line - 2) : line]:
        for character, name in ("\t", "a tab"), ("\xa0", "a no-break space"):
            if character in content:
                return f". Line {number} has {name}; YAML needs plain spaces"
    return ""


class _BoundedLoader(yaml.SafeLoader):
    def construct_document(self, node: yaml.Node) -> Any:
        # Counted before anything is built, since `<<` merges copy what their aliases stand for.
        pending, count = [node], 0
        while pending:
            current = pending.pop()
            if isinstance(current, yaml.CollectionNode):
                is_mapping = isinstance(current, yaml.MappingNode)
                pending += [part for pair in current.value for part in pair] if is_mapping else current.value
                count += len(current.value)
            if count > MAX_YAML_VALUES:
                raise yaml.YAMLError(f"with aliases expanded it holds more than {MAX_YAML_VALUES} values")
        return super().construct_document(node)


def _checked(path: Path, document: object) -> dict[str, Any]:
    if not isinstance(document, dict):
        raise InvalidModel(f"{path.name} must hold keys and values, not a {type(document).__name__}")
    level: list[Any] = [document]
    for _ in range(MAX_DEPTH):
        if not level:
            break
        groups = (item.values() if isinstance(item, dict) else item for item in level)
        level = [item for group in groups for item in group if isinstance(item, dict | list)]
    if level:
        raise _too_deep(path)
    return document


def _too_deep(path: Path) -> InvalidModel:
    return InvalidModel(f"{path.name} is nested more than {MAX_DEPTH} levels deep")


def _text(fields: dict[str, Any], key: str) -> str:
    value = fields.get(key)
    if isinstance(value, dict | list | bool):
        raise InvalidModel(f'MANIFEST.json: "{key}" must be a string, not a {type(value).__name__}')
    return "" if value is None else str(value).strip()
