"""Finding the model's class in an archive's `--model-file`."""

import importlib.util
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
    path = Path(model_dir, model_file)
    if not path.is_file():
        raise FileNotFoundError(f"The manifest names the model file {model_file}, which the archive lacks")
    name = ".".join(Path(model_file).with_suffix("").parts)
    return importlib.import_module(name) if _is_importable(name, path) else _run_file(name, path, model_dir)


def _is_importable(name: str, path: Path) -> bool:
    try:
        spec = importlib.util.find_spec(name)
    except (ImportError, ValueError):
        return False
    return spec is not None and Path(spec.origin or "").resolve() == path.resolve()


def _run_file(name: str, path: Path, model_dir: str) -> ModuleType:
    """With no server, as in a handler's own tests, nothing has made the folder importable."""
    spec = importlib.util.spec_from_file_location(name, path)
    if spec is None or spec.loader is None:
        raise ValueError(f"The model file {path.name} is not Python source")
    module = importlib.util.module_from_spec(spec)
    if name not in sys.stdlib_module_names:
        sys.modules[name] = module
    sys.path.append(model_dir)
    try:
        spec.loader.exec_module(module)
    finally:
        sys.path.remove(model_dir)
    return module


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
