"""Which files of a plain folder make a model. `serve`, `check` and `pack` all ask here, and so agree."""

import os
import zipfile
from collections.abc import Mapping
from pathlib import Path, PurePath
from typing import Any, NamedTuple

from app.archives.manifest import MANIFEST_PATH, Manifest, peek_manifest
from workers.errors import InvalidModel
from workers.handling.modules import own_module_file
from workers.placement.source import Script

HANDLER = "handler.py"
CONFIG = "model-config.yaml"
REQUIREMENTS = "requirements.txt"
MODEL_SUFFIXES = (".pt", ".pth", ".pt2", ".onnx", ".safetensors")
MAX_PATH_CHARS = 255  # A longer string is not taken for a file's name.


def handlers_in(folder: Path) -> list[str]:
    """`handler.py`, or else each file at the top that has a function to call."""
    if os.path.isfile(folder / HANDLER):
        return [HANDLER]
    scripts = [file for file in sorted(folder.glob("[!.]*.py")) if not file.name.startswith("test_")]
    return [file.name for file in scripts if Script(file).defines_handler()]


def is_one_model(folder: Path) -> bool:
    """A folder with a handler is still a store if it holds an archive that was not packed from it."""
    archives = [path for path in folder.glob("[!.]*") if _is_archive(path)]
    name = folder.resolve().name
    return bool(handlers_in(folder)) and all(is_archive_of(path, name) for path in archives)


def is_archive_of(path: Path, name: str) -> bool:
    """Whether `pack` wrote it for that model: under the model's name, or with a version after that."""
    if not _is_archive(path):
        return False
    is_plain = path.name in (name, f"{name}.mar", f"{name}.tar.gz")
    return is_plain or (path.name.startswith(f"{name}-") and peek_manifest(path).name == name)


def scripts_of(folder: Path, fields: Mapping[str, Any]) -> list[Path]:
    """The files in `folder` that a manifest's handler and model file stand for."""
    names = [str(fields.get(field) or "").partition(":")[0] for field in ("handler", "modelFile")]
    files = [own_module_file(folder, name.removesuffix(".py").replace("/", ".")) for name in names]
    return [file for file in files if file and file.is_file()]


def describe_folder(folder: Path) -> dict[str, str]:
    """The manifest's fields that name files, or nothing if it holds no handler. Raises InvalidModel."""
    handlers = handlers_in(folder)
    if len(handlers) > 1:
        names = ", ".join(handlers)
        raise InvalidModel(
            f"{folder.name} has several handlers ({names}); rename one to {HANDLER}, or name it"
        )
    if not handlers:
        return {}
    weights = [path.name for path in folder.glob("[!.]*") if path.name.lower().endswith(MODEL_SUFFIXES)]
    named = {"handler": handlers[0], "configFile": CONFIG, "requirementsFile": REQUIREMENTS}
    fields = {field: name for field, name in named.items() if os.path.isfile(folder / name)}
    if len(weights) == 1:  # BaseHandler loads these two by itself, and only a state dict needs the second.
        fields["serializedFile"] = weights[0]
    has_model_file = handlers[0] != "model.py" and os.path.isfile(folder / "model.py")
    if has_model_file and _may_be_state_dict(folder, weights):
        fields["modelFile"] = "model.py"
    return fields


def documents_in(folder: Path) -> Manifest:
    """What a folder says about itself when its handler is named elsewhere."""
    config, listing = (name if os.path.isfile(folder / name) else "" for name in (CONFIG, REQUIREMENTS))
    return Manifest(config_file=config, requirements_file=listing)


def _is_archive(path: Path) -> bool:
    return path.name.endswith((".mar", ".tar.gz")) or os.path.exists(path / MANIFEST_PATH)


def _may_be_state_dict(folder: Path, weights: list[str]) -> bool:
    if len(weights) != 1 or weights[0].lower().endswith((".pt2", ".onnx")):
        return False
    try:
        with zipfile.ZipFile(folder / weights[0]) as archive:
            return not any(name.endswith("/constants.pkl") for name in archive.namelist())  # TorchScript's.
    except (OSError, zipfile.BadZipFile):
        return True


class Needs(NamedTuple):
    scripts: list[Path]  # The script itself, and every Python file of `modules`.
    modules: list[Path]  # The modules and whole packages that it imports.
    named: list[Path]  # The other files and folders whose names it holds as strings.


def needs_of(script: Path, folder: Path | None = None) -> Needs:
    """Follows imports through `folder`, or else the script's own, wherever in a file they stand."""
    folder = folder or script.parent
    modules, named = {script: None}, dict[Path, None]()
    scripts = [script]
    for file in scripts:  # The list grows as imports are found.
        source = Script(file)
        for name in source.top_level_imports():
            if not (module := own_module_file(folder, name)):
                continue
            module = module.parent if module.name == "__init__.py" else module
            sources = [*module.rglob("*.py"), *module.glob("*.so")] if module.is_dir() else [module]
            if sources and module not in modules:  # A folder of data may share a library's name.
                modules[module] = None
                scripts += [each for each in sources if each.suffix == ".py"]
        named |= dict.fromkeys(_files_named(source, folder))
    return Needs(scripts, list(modules)[1:], [path for path in named if path not in modules])


def _files_named(script: Script, folder: Path) -> list[Path]:
    # An f-string leaves a slash before the name, as in f"{model_dir}/labels.txt".
    paths = (PurePath(text.lstrip("/")) for text in script.strings() if len(text) <= MAX_PATH_CHARS)
    inside = (folder / path for path in paths if path.parts and ".." not in path.parts)
    return list(filter(os.path.exists, inside))
