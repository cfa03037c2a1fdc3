"""Get the base that an adapter needs, and the adapters that a base lists."""

import contextlib
import os
import re
from pathlib import Path
from typing import TYPE_CHECKING, Any

from app.archives.formats import names_in
from app.archives.manifest import read_json
from app.sources.hub.describe import PREFIX, SavedModel, fetch
from app.sources.hub.files import CONFIG, check_pulled, is_adapter, is_saved_model, weight_files
from app.sources.hub.tasks import detect_task, tag_in_card
from app.sources.urls import is_remote, public_url
from relight.tasks import TaskName
from workers.errors import InvalidModel, ModelNotFound, ServingError
from workers.hub import ADAPTER_CONFIG
from workers.hub.adapters.folders import ADAPTER_WEIGHTS, check_adapter, laid_over, new_class
from workers.hub.options import HubOptions

if TYPE_CHECKING:
    from app.sources.opener import Opener

_REPOSITORY = re.compile(r"(\w[\w.-]{0,95}/)?\w[\w.-]{0,95}", re.ASCII)
_REMEDY = "--base or config.hub.base can name its base, as a folder or as hf:ORG/NAME"


def base_of(opener: "Opener", model: SavedModel, options: HubOptions) -> SavedModel | None:
    """None unless the model is an adapter without the weights of its base."""
    if not is_adapter(model.folder):
        if options.base:
            raise InvalidModel(f"config.hub.base is for a peft adapter alone, and {model.label} is not one")
        return None
    settings = _settings_of(model)
    try:
        base = _get(opener, options.base or _named_base(opener, model, settings), options)
        if (base.folder / ADAPTER_CONFIG).exists():
            raise InvalidModel(f"{base.label} has an adapter itself; merge that into its weights first")
        if not (is_saved_model(base.folder) and (base.folder / CONFIG).is_file()):
            raise InvalidModel(f"{base.label} has no {CONFIG} and weights that transformers saved")
    except ServingError as error:
        message = (
            f"{model.label} is a peft adapter, and its base cannot be opened: {error.message}. {_REMEDY}"
        )
        raise type(error)(message) from None
    return base


def task_on(base: SavedModel, adapter: SavedModel, chosen: TaskName | None) -> TaskName:
    """What the base is for says nothing of an adapter that gives it another head."""
    tag = adapter.tag or tag_in_card(adapter.folder)
    if not (tag or new_class(base.folder, adapter.folder)):
        tag = base.tag or tag_in_card(base.folder)
    with laid_over(base.folder, adapter.folder) as folder:
        return detect_task(f"{adapter.label} on {base.label}", folder, tag or None, chosen)


def weights_dir(opener: "Opener", base: SavedModel, options: HubOptions) -> Path:
    """Where the workers of every adapter on this base keep their one copy of it, if they must convert it."""
    files = [base.folder / name for name in weight_files(names_in(base.folder), base.folder)]
    stamps = tuple((file.resolve(), file.stat().st_mtime_ns) for file in files)
    return opener.scratch.shared_name((stamps, options.dtype), opener.cleanup)


def listed_adapters(opener: "Opener", base: SavedModel, options: HubOptions) -> dict[str, Path]:
    """The folder of each of `config.hub.adapters`. Whatever base their files name, they get this one."""
    if options.adapters and (base.folder / ADAPTER_CONFIG).exists():
        raise InvalidModel(f"config.hub.adapters is for a base, and {base.label} has an adapter itself")
    folders = {}
    for name, target in options.adapters.items():
        if not is_adapter((adapter := _get(opener, target, options)).folder):
            raise InvalidModel(f"config.hub.adapters.{name}: {adapter.label} is not a peft adapter alone")
        _settings_of(adapter)
        folders[name] = adapter.folder
    return folders


def _settings_of(adapter: SavedModel) -> dict[str, Any]:
    try:
        settings = read_json(adapter.folder / ADAPTER_CONFIG)
    except InvalidModel as error:
        raise InvalidModel(f"{adapter.label} is a peft adapter, but {error.message}") from None
    check_adapter(settings, adapter.label)
    if not any((adapter.folder / name).is_file() for name in ADAPTER_WEIGHTS):
        raise InvalidModel(f"{adapter.label} is a peft adapter with no {ADAPTER_WEIGHTS[0]}")
    return settings


def _named_base(opener: "Opener", adapter: SavedModel, settings: dict[str, Any]) -> str:
    """Nobody has vouched for the adapter's file, so it reaches only what its own url could have reached."""
    name, revision = settings.get("base_model_name_or_path"), settings.get("revision")
    if not (isinstance(name, str) and name and name.isprintable()):
        raise InvalidModel(f"its {ADAPTER_CONFIG} names none")
    is_local = not adapter.label.startswith(PREFIX)
    # peft looks in the current folder. A base that has moved with its adapter is beside it.
    for parent in (Path(), adapter.folder.parent) if is_local else ():
        if os.path.isdir(folder := os.path.abspath(parent / name)):
            with contextlib.suppress(ModelNotFound):
                return str(opener.locate(folder))
    if _REPOSITORY.fullmatch(name):
        return f"{PREFIX}{name}@{revision}" if revision else f"{PREFIX}{name}"
    why = "is not there or may not be read" if is_local else "an adapter from the hub may not read"
    raise ModelNotFound(f"it names the folder {name!r:.300}, which {why}")


def _get(opener: "Opener", target: str, options: HubOptions) -> SavedModel:
    if target.startswith(PREFIX):
        opener.check_allowed(target)
        return fetch(target, options, opener.settings, opener.checkpoint, is_part=True)
    if is_remote(target):
        raise InvalidModel(f"{public_url(target)} is neither a folder nor of the form hf:ORG/NAME")
    check_pulled(folder := opener.locate(target))
    return SavedModel(folder.name, folder)
