"""Which of a repository's files serving needs, and whether a folder has them all."""

import json
import posixpath
import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

from app.archives.formats import LFS_POINTER, TRANSFORMERS_WEIGHTS, names_in
from app.archives.manifest import read_json
from workers.errors import InvalidModel
from workers.hub import ADAPTER_CONFIG
from workers.hub.adapters.folders import ADAPTER_WEIGHTS, VOCABULARY

CONFIG = "config.json"
CARD = "README.md"
MODULES = "modules.json"
SENTENCE_CONFIG = "config_sentence_transformers.json"
MAX_CONFIG_BYTES = 2**24  # It may name tens of thousands of labels.

_SMALL = re.compile(r"[\w.-]+\.(json|txt|model|jinja|tiktoken|spm|codes)")
_VOCABULARY = re.compile(VOCABULARY)
_PROCESSOR = re.compile(r"(preprocessor|processor|tokenizer)_config\.json")
# Without one of these, a model loads with the library's defaults and gives other answers.
_SETTINGS = re.compile(
    r"(tokenizer_|preprocessor_|generation_|adapter_|sentence_\w+_|router_)?config\.json"
    r"|config_sentence_transformers\.json|modules\.json|chat_template\.jinja|merges\.txt"
)
_MODULES_WITH_WEIGHTS = ("Transformer", "Dense", "StaticEmbedding")


def is_saved_model(folder: Path) -> bool:
    """Whether transformers, sentence-transformers or peft saved it, with weights for PyTorch."""
    if is_adapter(folder):
        return True
    if (folder / CONFIG).is_file() and any((folder / name).is_file() for name in TRANSFORMERS_WEIGHTS):
        return True
    # Early releases of sentence-transformers wrote no settings of their own.
    has_modules = (folder / SENTENCE_CONFIG).is_file() or any(folder.glob("*_Pooling"))
    return has_modules and has_weights(names_in(folder), folder)


def is_adapter(folder: Path) -> bool:
    """Whether it holds an adapter without the weights of its base."""
    return lists_an_adapter(
        [name for name in (ADAPTER_CONFIG, *TRANSFORMERS_WEIGHTS) if (folder / name).is_file()]
    )


def lists_an_adapter(names: Collection[str]) -> bool:
    return ADAPTER_CONFIG in names and not _first_of(TRANSFORMERS_WEIGHTS, "", names)


def has_weights(names: Collection[str], folder: Path) -> bool:
    """`folder` already has the repository's modules.json, if there is one."""
    if lists_an_adapter(names):
        return _first_of(ADAPTER_WEIGHTS, "", names) is not None
    return any(_first_of(TRANSFORMERS_WEIGHTS, parent, names) for parent in _folders(names, folder))


def check_pulled(folder: Path) -> None:
    """A clone that was made without Git LFS has a short text in place of each large file."""
    for name in *weight_files(names_in(folder), folder), "tokenizer.json":
        if LFS_POINTER.fits(folder / name):
            raise InvalidModel(LFS_POINTER.explain(f"{folder.name}/{name}"))


def read_config(folder: Path) -> dict[str, Any]:
    """A model of sentence-transformers may have none at its root."""
    needs_none = modules_of(folder) and not (folder / CONFIG).is_file()
    return {} if needs_none else read_json(folder / CONFIG, MAX_CONFIG_BYTES)


def small_files(names: Collection[str], folder: Path, *, with_code: bool) -> list[str]:
    """Everything but the weights. `folder` already has the repository's modules.json, if there is one."""
    folders = _folders(names, folder)
    return [
        name
        for name in names
        if name == CARD
        or (with_code and name.endswith(".py"))
        or (posixpath.dirname(name) in folders and _SMALL.fullmatch(posixpath.basename(name)))
    ]


def weight_files(names: Collection[str], folder: Path) -> list[str]:
    """The weights of each module, and the root's last. `folder` already has the small files."""
    found = []
    for parent in sorted(_folders(names, folder), reverse=True):
        chosen = _first_of(TRANSFORMERS_WEIGHTS, parent, names)
        if chosen and not chosen.endswith(".index.json"):
            found.append(chosen)
        elif chosen and (shards := read_json(folder / chosen).get("weight_map")):
            found += sorted({posixpath.join(parent, str(shard)) for shard in shards.values()})
        # It comes after any base beside it, or half a download would look like a whole adapter alone.
        if adapter := _first_of(ADAPTER_WEIGHTS, parent, names):
            found.append(adapter)
    return found


def is_complete(folder: Path, listed: Collection[str] = ()) -> bool:
    """Whether a folder in the cache holds a whole model. Any program may have been downloading it.

    `listed` is the repository's files, where the cache knows them.
    """
    present = {path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()}
    try:
        modules, weights = modules_of(folder), weight_files(present, folder)
        small = small_files(listed, folder, with_code=False)
        settings = [name for name in small if _SETTINGS.fullmatch(posixpath.basename(name))]
        settings += [posixpath.join(path, CONFIG) for path, kind in modules if kind.endswith("Pooling")]
        with_weights = {path for path, kind in modules if kind.endswith(_MODULES_WITH_WEIGHTS)}
        adapted = [
            each for each in _folders(present, folder) if posixpath.join(each, ADAPTER_CONFIG) in present
        ]
        if lists_an_adapter(present):  # Its base has whatever its repository lacks.
            wanted = {*settings, *filter(_VOCABULARY.fullmatch, small), *weight_files(listed, folder)}
            return (
                lists_an_adapter({*present, *listed}) and has_weights(present, folder) and present >= wanted
            )
        return (
            bool(weights)
            and present >= {*weights, *settings}
            and all(_first_of(ADAPTER_WEIGHTS, parent, present) for parent in adapted)
            and with_weights <= set(map(posixpath.dirname, weights))
            and _reads_inputs(read_config(folder), present)
        )
    except InvalidModel:
        return False


def _first_of(formats: Collection[str], parent: str, names: Collection[str]) -> str | None:
    return next((name for each in formats if (name := posixpath.join(parent, each)) in names), None)


def _reads_inputs(config: dict[str, Any], present: set[str]) -> bool:
    """Whether the tokenizer or the processor is there. transformers would make up an empty vocabulary."""
    names = set(map(posixpath.basename, present))
    if "pretrained_cfg" in config or any(map(_VOCABULARY.fullmatch, names)):  # timm's need neither.
        return True
    needs_vocabulary = "vocab_size" in config and config.get("tokenizer_class") != "ByT5Tokenizer"
    return not needs_vocabulary and any(map(_PROCESSOR.fullmatch, names))


def _folders(names: Collection[str], folder: Path) -> set[str]:
    """The root, and the folders of sentence-transformers' modules, which may hold further modules."""
    modules = tuple(f"{path}/" for path, _ in modules_of(folder) if path)
    inside = {posixpath.dirname(name) for name in names if name.startswith(modules)}
    return {"", *(path for path in inside if posixpath.basename(path) not in ("onnx", "openvino"))}


def modules_of(folder: Path) -> list[tuple[str, str]]:
    """The folder and the class of each of sentence-transformers' modules."""
    if not (folder / MODULES).is_file():
        return []
    try:
        return [
            (str(each["path"]), str(each["type"])) for each in json.loads((folder / MODULES).read_bytes())
        ]
    except (ValueError, TypeError, KeyError, RecursionError):
        raise InvalidModel(f"{MODULES} must be a list of modules, each with a path and a type") from None
