"""Finding the model's class in an archive's `--model-file`."""

import importlib
import inspect
import logging
import sys
from pathlib import Path
from types import CodeType, ModuleType

import torch

from ts.utils.util import list_classes_from_module

logger = logging.getLogger(__name__)


def import_model_file(model_dir: str, model_file: str) -> ModuleType:
    """Import it under its own name, which is the one that pickles and TorchScript look for."""
    if not Path(model_dir, model_file).is_file():
        raise FileNotFoundError(f"The manifest names the model file {model_file}, which the archive lacks")
    name = ".".join(Path(model_file).with_suffix("").parts)
    if model_dir in sys.path:  # As in a server.
        return importlib.import_module(name)
    sys.path.insert(0, model_dir)
    try:
        return importlib.import_module(name)
    finally:
        sys.path.remove(model_dir)


def choose_model_class(module: ModuleType, named: str | None) -> type:
    """The class called `named`, or the only one, or the only network that is not a part of another."""
    file = Path(module.__file__ or module.__name__).name
    if named is not None:
        chosen = getattr(module, named, None)
        if not isinstance(chosen, type):
            raise ValueError(f"modelClass is {named}, but {file} has no such class")
        return chosen
    classes = list(dict.fromkeys(list_classes_from_module(module)))  # An alias is not a second class.
    if not classes:
        raise ValueError(f"{file} defines no class. It must define the model's, built with no arguments.")
    if len(classes) == 1:
        return classes[0]
    networks = [cls for cls in classes if issubclass(cls, torch.nn.Module)]
    usable = [cls for cls in networks if _needs_no_arguments(cls)]
    whole = [cls for cls in usable if not any(_builds_on(other, cls) for other in networks)]
    if len(whole) != 1:
        names = ", ".join(cls.__name__ for cls in whole or classes)
        raise ValueError(
            f"It is not clear which class in {file} is the model: {names}. "
            "Name one that needs no arguments in model-config.yaml, as `modelClass: Name`."
        )
    logger.info("%s defines several classes; the model is %s", file, whole[0].__name__)
    return whole[0]


def _needs_no_arguments(cls: type) -> bool:
    try:
        inspect.signature(cls).bind()
    except TypeError:
        return False
    return True


def _builds_on(cls: type, part: type) -> bool:
    if cls is part or issubclass(part, cls):
        return False
    methods = (member.__code__ for member in vars(cls).values() if inspect.isfunction(member))
    return issubclass(cls, part) or any(_mentions(code, part.__name__) for code in methods)


def _mentions(code: CodeType, name: str) -> bool:
    nested = (constant for constant in code.co_consts if isinstance(constant, CodeType))
    return name in code.co_names or any(_mentions(inner, name) for inner in nested)
