"""Everything that a model's Python can read, so that each call can tell whether any of it has changed.

A graph or a copy stands for the model only while this stays the same.
"""

import collections
import dis
import enum
import functools
import gc
import itertools
import operator
import sys
import types
from collections.abc import Callable, Collection, Iterator
from pathlib import PurePath
from typing import Any

import numpy as np
import torch
from torch.utils import _pytree as pytree

from ts._optimize.optimizer import OUR_HANDLERS, Unsafe

MAX_VALUES = 200_000  # Each is compared on every call.

# The models of these libraries compute from their inputs and their attributes, and from nothing else.
_LIBRARIES = frozenset(
    {
        *("torch", "torchvision", "timm", "einops"),
        *("transformers", "sentence_transformers", "huggingface_hub", "kernels", "peft"),
    }
)
PURE_MODULES = _LIBRARIES | {
    *("ts", "numpy", "math", "operator", "_operator", "functools", "_functools", "itertools"),
    *("builtins", "collections", "contextlib", "copy", "dataclasses", "enum", "typing", "warnings"),
}
# The ways in which those modules reach files, chance, or a tensor's values unseen.
_IMPURE_NAMES = frozenset({"open", "load", "eval", "exec", "globals", "print", "random", "numpy", "tolist"})
# Methods that make or prepare a model, and that a call does not run.
_SET_UP = frozenset({"__init__", "__repr__", "__getstate__", "__setstate__", "extra_repr", "train", "eval"})
# Bookkeeping that every module has, and that a call does not read.
_UNREAD = frozenset(vars(torch.nn.Module())) - {
    *("training", "_parameters", "_buffers", "_modules", "_forward_hooks", "_forward_pre_hooks"),
}

CONSTANTS = (int, float, complex, str, bytes, range, type(None), type(...), enum.Enum, PurePath, np.generic)
_WRAPPERS = (tuple, slice, types.MethodType, property, staticmethod, classmethod)
_GONE = object()


class ModelState:
    """The model's attributes and tensors, and the classes, globals and closures of its author's code.

    Raises Unsafe if there is too much of it.
    """

    def __init__(self, model: Any) -> None:
        self.tensors: list[torch.Tensor] = []
        self.opaque: list[Any] = []  # Objects that cannot be looked into, such as a file or a lock.
        self.has_own_code = False  # Whether any of its code is not a known library's.
        self.own_modules: set[str] = set()  # Where that code is, unless it is a hub handler's.
        self.patched = ""  # A library's method that the author has replaced, if there is one.
        self._doubt = ""
        # What each call reads again, with a name for each value.
        self._collections: list[tuple[Collection[Any], list[str], str]] = []
        self._readers: list[tuple[Callable[[], Any], str]] = []
        self._size = 0
        hooks = (
            torch.nn.modules.module._global_forward_hooks,
            torch.nn.modules.module._global_forward_pre_hooks,
        )
        self._waiting: list[tuple[Any, str]] = [(hooks, "torch's global hooks"), (model, "the model")]
        self.visited: list[tuple[Any, str]] = []  # Each value that was met, with its name, in order.
        seen: set[int] = set()
        while self._waiting:
            self.visited.append(self._waiting.pop())
            value, name = self.visited[-1]
            if not isinstance(value, CONSTANTS) and id(value) not in seen:
                seen.add(id(value))
                self._record(value, name)
        self._live = [each for each, *_ in self._collections]
        self._filled = [each for each in self._live if each]
        self._calls = [reader for reader, _ in self._readers]
        self._values = self._read()

    @property
    def doubt(self) -> str:
        """What the model's code may depend on that no call can check, if anything."""
        return self._doubt if self.has_own_code else ""

    def change(self) -> str:
        """The name of something that is not as it was, or nothing."""
        values = self._read()
        others = itertools.compress(itertools.count(), map(operator.is_not, values, self._values))
        for index in others:
            if not _equal(values[index], self._values[index]):
                return self._names()[index]
        return ""

    def _read(self) -> list[Any]:
        # The lengths come first, since the values after a changed one are out of step.
        values = itertools.chain.from_iterable(self._filled)
        return [*map(len, self._live), *values, *map(operator.call, self._calls)]

    def _names(self) -> list[str]:
        values = (name for _, names, _ in self._collections for name in names)
        return [*(name for *_, name in self._collections), *values, *(name for _, name in self._readers)]

    # Finding what there is to read.

    def _record(self, value: Any, name: str) -> None:
        if isinstance(value, torch.Tensor):
            self._visit_tensor(value, name)
        elif isinstance(value, np.ndarray | bytearray):
            self._count(np.asarray(value).nbytes // 256)
            self._readers.append((lambda: np.asarray(value).tobytes(), name))
        elif isinstance(value, dict):
            self._hold(value.keys(), [name] * len(value), name)
            self._hold(value.values(), [f"{name}[{key!r:.40}]" for key in value], name)
        elif isinstance(value, list | collections.deque):
            self._hold(value, [name] * len(value), name)
        elif isinstance(value, set | frozenset):  # Each process has an order of its own for these.
            self._hold(value, [name] * len(value), name, follow=False)
            self._waiting += ((each, name) for each in sorted(value, key=set_order))
        elif isinstance(value, (*_WRAPPERS, functools.partial, functools.cached_property)):
            self._waiting += ((each, name) for each in gc.get_referents(value))
        elif isinstance(value, types.FunctionType):
            self._visit_function(value)
        elif isinstance(value, type):
            self._visit_class(value)
        elif isinstance(value, types.ModuleType | types.BuiltinFunctionType):
            self._visit_import(value)
        elif isinstance(value, torch.jit.ScriptModule):
            self._visit_script(value)
        else:
            self._visit_object(value, name)

    def _visit_tensor(self, tensor: torch.Tensor, name: str) -> None:
        self.tensors.append(tensor)
        if torch.nn.parameter.is_lazy(tensor):
            self._readers.append((functools.partial(type, tensor), name))
            return
        if not tensor.is_inference():
            self._readers.append((functools.partial(getattr, tensor, "_version"), name))
        if is_dense(tensor):
            # Assigning to `.data` leaves the same object, with the same version, at another address.
            self._readers.append((functools.partial(tensor.is_set_to, tensor.detach()), name))
            if tensor.is_cpu and not tensor.dim():  # A GPU's kernel takes it by value.
                self._readers.append((tensor.item, name))

    def _visit_object(self, value: Any, name: str) -> None:
        kind, home = type(value), package_of(type(value).__module__)
        if not isinstance(value, torch.nn.Module):
            # Neither torch's own objects nor a tokenizer hold what a forward pass computes with.
            if home in ("torch", "numpy", "sympy", "typing") or is_tokenizer(value):
                return
            is_standard = home in sys.stdlib_module_names and not kind.__name__.endswith("Namespace")
            if is_standard or not hasattr(value, "__dict__"):
                self.opaque.append(value)
                self._doubt = self._doubt or f"{name} is a {kind.__name__}, whose state cannot be checked"
                return
        attributes, owner = vars(value), kind.__name__
        self._hold(attributes.values(), [f"{owner}.{key}" for key in attributes], owner, follow=False)
        self._waiting.append((kind, owner))
        for key, each in attributes.items():
            if key in ("_parameters", "_buffers", "_modules") and isinstance(each, dict):
                self._hold(each.values(), [f"{owner}.{part}" for part in each], owner)
            elif key not in _UNREAD:
                self._waiting.append((each, f"{owner}.{key}"))

    def _visit_script(self, module: torch.jit.ScriptModule) -> None:
        """TorchScript keeps a module's attributes outside Python, and has no globals."""
        self._waiting += ((each, "") for each in module.children())
        self._waiting.append(((module._forward_hooks, module._forward_pre_hooks), "a hook"))
        for key, value in torch._C._jit_debug_module_iterators(module._c)["named_attributes"]:  # type: ignore[attr-defined]
            if key not in _UNREAD and not isinstance(value, torch.ScriptObject):
                self._watch(functools.partial(module._c.getattr, key), f"{module.original_name}.{key}")

    def _visit_class(self, kind: type) -> None:
        self._waiting += ((base, "") for base in kind.__bases__)
        if package_of(kind.__module__) not in PURE_MODULES | sys.stdlib_module_names:
            self._note_module(kind.__module__)
            members = vars(kind)
            names = [f"{kind.__name__}.{key}" for key in members]
            self._hold(members.values(), names, kind.__name__, follow=False)
            self._waiting += (
                (each, name)
                for (key, each), name in zip(members.items(), names, strict=True)
                if key not in _SET_UP and (not key.startswith(("__", "_abc_")) or callable(each))
            )
        elif "forward" in vars(kind):  # The author may have replaced a library's.
            self._watch(functools.partial(vars(kind).get, "forward"), f"{kind.__name__}.forward")
            home = package_of(getattr(vars(kind)["forward"], "__module__", "torch"))
            # A GraphModule writes its own.
            if home not in PURE_MODULES and not issubclass(kind, torch.fx.GraphModule):
                self.patched = f"{kind.__name__}.forward"
        elif package_of(kind.__module__) not in PURE_MODULES | {"abc", "types", "argparse"}:
            self._doubt = self._doubt or f"its code uses {kind.__module__}.{kind.__name__}"

    def _visit_import(self, value: types.ModuleType | types.BuiltinFunctionType) -> None:
        """A module, or a function that is written in C."""
        if isinstance(value, types.ModuleType):
            home = value.__name__
        else:
            home = value.__module__ or type(value.__self__).__module__
            if not isinstance(value.__self__, types.ModuleType):
                self._waiting.append((value.__self__, value.__qualname__))
        if package_of(home) not in PURE_MODULES or home.startswith("numpy.random"):
            self._doubt = self._doubt or f"its code uses {home}"

    def _visit_function(self, function: types.FunctionType) -> None:
        home, name = function.__globals__.get("__name__") or "", function.__qualname__
        if package_of(home) in PURE_MODULES:
            # A library's decorator, such as torch.no_grad, may wrap the author's code.
            self._waiting.append((getattr(function, "__wrapped__", None), name))
            return
        self.has_own_code = True
        if package_of(home) in sys.stdlib_module_names:
            self._doubt = self._doubt or f"its code uses {home}"
            return
        self._note_module(home)
        self._waiting += (
            (each, name) for each in (function.__defaults__, function.__kwdefaults__, vars(function))
        )
        for variable, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            self._watch(functools.partial(_contents, cell), variable)
        for operation, word in _names_in(function.__code__):
            if operation in ("LOAD_GLOBAL", "STORE_GLOBAL"):
                self._watch(functools.partial(function.__globals__.get, word, _GONE), word)
            if word in _IMPURE_NAMES or (operation == "IMPORT_NAME" and package_of(word) not in PURE_MODULES):
                self._doubt = self._doubt or f"{name} uses {word}"

    def _note_module(self, module: str) -> None:
        if not module.startswith(OUR_HANDLERS):
            self.own_modules.add(module)

    def _hold(self, values: Collection[Any], names: list[str], name: str, *, follow: bool = True) -> None:
        """`values` must be live, as a list or the view of a dict is."""
        self._count(len(values) + 1)
        self._collections.append((values, names, name))
        if follow:
            self._waiting += zip(values, names, strict=True)

    def _watch(self, reader: Callable[[], Any], name: str) -> None:
        self._count(1)
        self._readers.append((reader, name))
        if (value := reader()) is not _GONE:
            self._waiting.append((value, name))

    def _count(self, values: int) -> None:
        self._size += values
        if self._size > MAX_VALUES:
            raise Unsafe(f"it holds more than {MAX_VALUES:,} values, which every call would have to check")


def is_dense(tensor: torch.Tensor) -> bool:
    """Whether it is an ordinary array in memory."""
    plain = type(tensor) in (torch.Tensor, torch.nn.Parameter)
    return plain and tensor.layout is torch.strided and not (tensor.is_quantized or tensor.is_meta)


def is_tokenizer(value: Any) -> bool:
    return hasattr(type(value), "batch_decode")


def set_order(value: Any) -> str:
    return repr(value) if isinstance(value, (*CONSTANTS, tuple)) else ""


def _equal(one: Any, other: Any) -> bool:
    """A handler may set an attribute to the value that it has already."""
    if one is other:
        return True
    if type(one) is not type(other):
        return False
    if isinstance(one, tuple | list | dict):
        (ones, layout), (others, other_layout) = map(pytree.tree_flatten, (one, other))
        return layout == other_layout and not layout.is_leaf() and all(map(_equal, ones, others))
    return isinstance(one, CONSTANTS) and bool(one == other)


def package_of(module: str | None) -> str:
    return (module or "").partition(".")[0]


def _contents(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # The variable has no value yet.
        return _GONE


def _names_in(code: types.CodeType) -> Iterator[tuple[str, str]]:
    """Each global, attribute and import that it names, after the name of the instruction."""
    yield from (
        (each.opname, each.argval) for each in dis.get_instructions(code) if each.opcode in dis.hasname
    )
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            yield from _names_in(inner)
