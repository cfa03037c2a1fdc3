"""Find what to call in a handler's module, and initialise it."""

import asyncio
import importlib
import inspect
from collections.abc import Callable
from pathlib import Path, PurePath
from types import ModuleType
from typing import Any, NamedTuple

import ts
from ts.context import Context
from workers.handling import plain
from workers.handling.modules import own_module_file
from workers.logs import log
from workers.spec import ModelSpec

Call = Callable[[Any, Context], Any]

_BUILT_INS = Path(ts.__file__).parent / "torch_handler"


class EntryPointError(Exception):
    """The handler's module does not say clearly what to call."""


class Entry(NamedTuple):
    call: Call
    description: str  # Such as "class Handler in handler.py".
    target: Any = None  # The handler's instance, or its function as written.


def handler_module(spec: ModelSpec) -> str:
    """The name to import: the archive's own module, else a built-in, else an installed one."""
    name = PurePath(spec.handler.partition(":")[0]).name.removesuffix(".py")
    if own_module_file(spec.model_dir, name) is None and (_BUILT_INS / f"{name}.py").is_file():
        return f"ts.torch_handler.{name}"
    return name


def load_entry(spec: ModelSpec, context: Context) -> Entry:
    module = _import(handler_module(spec), spec)
    file = Path(module.__file__ or module.__name__).name
    target = _find_target(module, file, spec.handler.partition(":")[2])
    if plain.is_plain(target):
        call = plain.adapt(module, target, context)
        return Entry(call, f"plain function {target.__name__} in {file}", target)
    if inspect.isclass(target):
        instance: Any = target()
        if hasattr(instance, "initialize"):
            instance.initialize(context)
        return Entry(instance.handle, f"class {target.__name__} in {file}", instance)
    if inspect.iscoroutine(loading := target(None, context)):
        asyncio.get_event_loop().run_until_complete(loading)
    name = getattr(target, "__name__", "handle")
    return Entry(_warn_if_reloading(module, target), f"function {name} in {file}", target)


def _import(name: str, spec: ModelSpec) -> ModuleType:
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if error.name != name:
            raise
    raise EntryPointError(
        f"the handler {spec.handler!r} is not in the archive, and is not a built-in handler"
    )


def _find_target(module: ModuleType, file: str, wanted: str) -> Any:
    if wanted:
        if not callable(getattr(module, wanted, None)):
            defined = [name for name, value in vars(module).items() if _is_defined_in(module, value)]
            raise EntryPointError(f"{file} has no class or function {wanted!r}; it has {', '.join(defined)}")
        return getattr(module, wanted)
    if callable(getattr(module, "handle", None)):
        return module.handle
    classes = list(dict.fromkeys(value for value in vars(module).values() if inspect.isclass(value)))
    handlers = [cls for cls in classes if hasattr(cls, "handle")]
    # Last come a class that sets `handle` on its instances, and one that the file only imports.
    candidates = [cls for cls in handlers if _is_defined_in(module, cls)]
    if not candidates and plain.is_plain(getattr(module, "predict", None)):
        return module.predict
    candidates = (
        candidates
        or [cls for cls in classes if _is_defined_in(module, cls) and hasattr(cls, "initialize")]
        or [cls for cls in handlers if hasattr(cls, "initialize")]
    )
    leaves = [cls for cls in candidates if not any(cls in other.__mro__[1:] for other in candidates)]
    if len(leaves) == 1:
        return leaves[0]
    if leaves:
        names = [cls.__name__ for cls in leaves]
        raise EntryPointError(
            f"{file} has several handler classes ({', '.join(names)}); choose one, as in {file}:{names[0]}"
        )
    raise EntryPointError(
        f"{file} needs a class with a `handle` method, a function `handle(data, context)` "
        "or a function `predict(batch)`"
    )


def _is_defined_in(module: ModuleType, value: Any) -> bool:
    return (inspect.isclass(value) or inspect.isfunction(value)) and value.__module__ == module.__name__


def _warn_if_reloading(module: ModuleType, function: Call) -> Call:
    """A function over a singleton runs `initialize` until that sets `initialized`. Some never do."""
    singletons = [value for value in vars(module).values() if hasattr(type(value), "initialize")]
    singletons = [value for value in singletons if hasattr(value, "initialized") and not value.initialized]
    if not singletons:
        return function

    def call(data: Any, context: Context) -> Any:
        results = function(data, context)
        while singletons:
            if not (singleton := singletons.pop()).initialized:
                log.warning(
                    "%s.initialize never sets self.initialized = True, so the model is loaded again "
                    "for every request",
                    type(singleton).__name__,
                )
        return results

    return call
