"""Find a handler's module and the class or function to call in it, and tell which form it has."""

import inspect
from pathlib import Path, PurePath
from types import ModuleType
from typing import Any

import ts
from workers.handling.entry import EntryPointError
from workers.handling.modules import own_module_file
from workers.handling.native import functions
from workers.spec import ModelSpec

_BUILT_INS = Path(ts.__file__).parent / "torch_handler"


def handler_module(spec: ModelSpec) -> str:
    """The name to import: the archive's own module, else a built-in, else an installed one."""
    name = PurePath(spec.handler.partition(":")[0]).name.removesuffix(".py")
    if own_module_file(spec.model_dir, name) is None and (_BUILT_INS / f"{name}.py").is_file():
        return f"ts.torch_handler.{name}"
    return name


def find_target(module: ModuleType, file: str, wanted: str) -> Any:
    """`wanted` is what follows the colon in the handler's name, if anything does. Raises EntryPointError."""
    if not wanted:
        return _unnamed(module, file)
    if callable(found := getattr(module, wanted, None)):
        return found
    # TorchServe then uses the class, and SageMaker's toolkit counts on that with `file.py:handle`.
    owners = [cls for cls in _classes(module) if callable(getattr(cls, wanted, None))]
    if wanted == "handle" or any(_is_defined_in(module, cls) for cls in owners):
        return _only_leaf([cls for cls in owners if _is_defined_in(module, cls)], file) or _unnamed(
            module, file
        )
    raise EntryPointError(f"{file} has no class or function {wanted!r}; it has {_defined(module)}")


def is_torchserves(module: ModuleType, target: Any, wanted: str) -> bool:
    """Whether it is to be called with `(data, context)`."""
    if inspect.isclass(target):
        return not hasattr(target, "predict") or hasattr(target, "handle") or hasattr(target, "initialize")
    is_predict = not wanted and target is not getattr(module, "handle", None)
    return functions.is_torchserves(target, by_default=not is_predict)


def _unnamed(module: ModuleType, file: str) -> Any:
    if callable(getattr(module, "handle", None)):
        return module.handle
    classes, predict = _classes(module), getattr(module, "predict", None)
    own = [cls for cls in classes if _is_defined_in(module, cls)]
    # In this order, so that a file keeps its meaning when it gains a helper named `predict`.
    found = (
        _only_leaf(_having(own, "handle"), file)
        or _only_leaf(_having(own, "initialize"), file)  # It sets `handle` on its instances.
        or _only_leaf(_having(classes, "handle", "initialize"), file)  # The file only imports it.
        or (predict if callable(predict) else None)
        or _only_leaf(_having(own, "load", "predict") or _having(own, "predict"), file)
    )
    if found is None:
        ours = "a function `predict`, or a class with `load` and `predict`"
        raise EntryPointError(
            f"{file} needs a class with a `handle` method, a function `handle(data, context)`, {ours}; "
            f"it has {_defined(module)}"
        )
    return found


def _only_leaf(candidates: list[type], file: str) -> type | None:
    """Where classes form a chain, the most derived one."""
    leaves = [cls for cls in candidates if not any(cls in other.__mro__[1:] for other in candidates)]
    if len(leaves) > 1:
        names, example = ", ".join(cls.__name__ for cls in leaves), f"{file}:{leaves[0].__name__}"
        raise EntryPointError(f"{file} has several handler classes ({names}); choose one, as in {example}")
    return next(iter(leaves), None)


def _defined(module: ModuleType) -> str:
    return ", ".join(name for name, value in vars(module).items() if _is_defined_in(module, value)) or "none"


def _classes(module: ModuleType) -> list[type]:
    return list(dict.fromkeys(value for value in vars(module).values() if inspect.isclass(value)))


def _having(classes: list[type], *names: str) -> list[type]:
    return [cls for cls in classes if all(hasattr(cls, name) for name in names)]


def _is_defined_in(module: ModuleType, value: Any) -> bool:
    return (inspect.isclass(value) or inspect.isfunction(value)) and value.__module__ == module.__name__
