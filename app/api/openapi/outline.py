"""A typed handler's schemas, read from its source, for a model that has yet to load. None of its code runs.

Only declarations are followed: classes with annotated fields, constants, and calls such as `Field`. Whatever
else the signature depends on makes the schemas unknown until the model has loaded.
"""

import ast
import builtins
import dataclasses
import importlib
import inspect
import types
from collections.abc import Callable, Iterator
from inspect import Parameter
from itertools import chain
from pathlib import Path
from typing import Any

import pydantic

import relight
from workers.handling.entry import handler_module
from workers.handling.modules import own_module_file
from workers.handling.native import forms, schemas
from workers.handling.native.inputs import Inputs
from workers.spec import ModelSpec

MAX_SOURCE_BYTES = 2**20  # Of one file.

_LIBRARIES = {"collections.abc", "dataclasses", "datetime", "decimal", "enum", "pathlib", "pydantic"}
_LIBRARIES |= {"relight", "typing", "typing_extensions", "uuid"}
_BUILTINS = {"bool", "bytes", "dict", "float", "int", "list", "set", "str", "tuple"}
_CALLS = (pydantic.Field, pydantic.ConfigDict, pydantic.StringConstraints, dataclasses.field)
_ARRAY = type("ndarray", (), {"__module__": "numpy", "__class_getitem__": lambda cls, _: cls})
_IMAGE = type("Image", (), {"__module__": "PIL.Image"})
# These stand in for classes whose libraries are too heavy to import.
_STAND_INS = {"PIL.Image.Image": _IMAGE, "numpy.float32": float, "numpy.float64": float, "numpy.int64": int}
_STAND_INS |= dict.fromkeys(["numpy.ndarray", "numpy.typing.NDArray", "torch.Tensor"], _ARRAY)

Function = ast.FunctionDef | ast.AsyncFunctionDef


class _Unknown(Exception):
    """Only running the handler would tell."""


class _Imported(str):
    """The full name of a module, or of something in one."""


def outline_of(spec: ModelSpec) -> dict[str, Any]:
    """What a load would report of the handler's inputs and outputs, or nothing."""
    try:
        module = _Module(spec.model_dir, handler_module(spec), {})
        node, owner = module.find_predict(spec.handler.partition(":")[2])
        task = module.task_of(node) or (owner and module.task_of(owner))
        function = module.function(node, is_method=owner is not None)
        form = forms.read_form(function, declares_task=bool(task), has_task=bool(spec.task))
        return {} if form.shape is forms.Shape.PLAIN else schemas.describe(form, Inputs(form), tried=False)
    except Exception:  # Any source may come here, and pydantic has errors of its own for each.
        return {}


class _Module:
    def __init__(self, folder: Path, name: str, read: dict[str, "_Module"]) -> None:
        file = own_module_file(folder, name)
        if file is None or file.suffix != ".py" or file.stat().st_size > MAX_SOURCE_BYTES:
            raise _Unknown
        read[name] = self
        self._folder, self._read = folder, read
        self._nodes: dict[str, ast.AST] = {}
        self._values: dict[str, Any] = {name: getattr(builtins, name) for name in _BUILTINS}
        for node in ast.parse(file.read_bytes()).body:
            match node:
                case ast.Import(names):
                    tops = ((each.asname, each.name, each.name.partition(".")[0]) for each in names)
                    self._values |= {
                        alias or top: _Imported(full if alias else top) for alias, full, top in tops
                    }
                case ast.ImportFrom(source, names, 0):
                    self._values |= {n.asname or n.name: _Imported(f"{source}.{n.name}") for n in names}
                case ast.ClassDef(own) | ast.FunctionDef(own) | ast.AsyncFunctionDef(own):
                    self._nodes[own] = node
                case ast.Assign([ast.Name(own)], value) | ast.AnnAssign(
                    ast.Name(own), _, ast.expr() as value
                ):
                    self._nodes[own] = value

    def find_predict(self, wanted: str) -> tuple[Function, ast.ClassDef | None]:
        """The function to call, and the class that it is a method of."""
        classes = [node for node in self._nodes.values() if isinstance(node, ast.ClassDef)]
        methods = {cls: {getattr(each, "name", ""): each for each in cls.body} for cls in classes}
        if not wanted and ("handle" in self._nodes or any("handle" in each for each in methods.values())):
            raise _Unknown
        found = self._nodes.get(wanted or "predict")
        if found is None:
            (found,) = [cls for cls in classes if methods[cls].keys() >= {"load", "predict"}]
        owner = found if isinstance(found, ast.ClassDef) else None
        if not isinstance(function := methods[owner]["predict"] if owner else found, Function):
            raise _Unknown
        return function, owner

    def task_of(self, node: Function | ast.ClassDef) -> Any:
        calls = [each for each in node.decorator_list if isinstance(each, ast.Call)]
        declared = [call for call in calls if ast.unparse(call.func).endswith("task")]
        return next((self.value(c.args[0]) for c in declared if self.value(c.func) is relight.task), None)

    def function(self, node: Function, *, is_method: bool) -> Callable[..., Any]:
        """An empty function with the same signature."""
        arguments, empty = node.args, Parameter.empty
        defaults = [None] * (len(arguments.args) - len(arguments.defaults)) + arguments.defaults
        kinds = (
            [Parameter.POSITIONAL_OR_KEYWORD] * len(defaults),
            [Parameter.KEYWORD_ONLY] * len(arguments.kwonlyargs),
        )
        listed = zip(
            arguments.args + arguments.kwonlyargs,
            defaults + arguments.kw_defaults,
            chain(*kinds),
            strict=True,
        )
        parameters = [
            Parameter(
                each.arg,
                kind,
                default=self.value(default) if default else empty,
                annotation=self._annotation(each.annotation),
            )
            for each, default, kind in listed
        ][is_method:]

        def returns() -> None: ...

        def yields() -> Iterator[None]:
            yield

        stub: Any = (
            yields if any(isinstance(n, ast.Yield | ast.YieldFrom) for n in ast.walk(node)) else returns
        )
        stub.__signature__ = inspect.Signature(parameters, return_annotation=self._annotation(node.returns))
        stub.__doc__ = ast.get_docstring(node)
        if forms.is_torchserves(stub, by_default=node.name != "predict"):
            raise _Unknown
        return stub  # type: ignore[no-any-return]

    def value(self, node: ast.AST) -> Any:
        found = self._evaluate(node)
        return self._follow(found) if isinstance(found, _Imported) else found

    def _annotation(self, node: ast.expr | None) -> Any:
        if isinstance(node, ast.Constant) and isinstance(node.value, str):
            node = ast.parse(node.value, mode="eval").body
        return Parameter.empty if node is None else self.value(node)

    def _evaluate(self, node: ast.AST) -> Any:
        match node:
            case ast.Name(name):
                if name in self._nodes:
                    self._values[name] = self._evaluate(self._nodes.pop(name))
                return self._values[name]
            case ast.Attribute(owner, name):
                if isinstance(holder := self._evaluate(owner), _Imported):
                    return _Imported(f"{holder}.{name}")
                return holder.__members__[name]  # Only an enum's.
            case ast.Subscript(owner, index):
                generic = self.value(owner)
                arguments = index.elts if isinstance(index, ast.Tuple) else [index]
                # A string is a type's name except in a Literal, and pydantic must not evaluate it.
                read = self.value if ast.unparse(owner).endswith("Literal") else self._annotation
                found = tuple(map(read, arguments))
                return generic[found if len(found) > 1 else found[0]]
            case ast.BinOp(left, ast.BitOr(), right):
                return self.value(left) | self.value(right)
            case ast.List(items) | ast.Tuple(items):
                return list(map(self.value, items))
            case ast.Call(function, given, named) if (call := self.value(function)) in _CALLS:
                return call(*map(self.value, given), **{str(k.arg): self.value(k.value) for k in named})
            case ast.ClassDef():
                return self._class(node)
        return ast.literal_eval(node)

    def _follow(self, name: str) -> Any:
        module, _, member = name.rpartition(".")
        if name in _STAND_INS or name == "PIL.Image":
            return _STAND_INS.get(name, _IMAGE)
        if module in _LIBRARIES and not member.startswith("_"):
            return getattr(importlib.import_module(module), member)
        return (self._read.get(module) or _Module(self._folder, module, self._read)).value(ast.Name(member))

    def _class(self, node: ast.ClassDef) -> type:
        annotations: dict[str, Any] = {}
        members = {"__annotations__": annotations, "__doc__": ast.get_docstring(node), "__module__": __name__}
        for statement in node.body:
            match statement:
                case ast.AnnAssign(ast.Name(name), annotation, value):
                    annotations[name] = self._annotation(annotation)
                    members |= {name: self.value(value)} if value else {}
                case ast.Assign([ast.Name(name)], value):
                    members[name] = self.value(value)
                case ast.ClassDef():
                    raise _Unknown
                case ast.FunctionDef(decorator_list=decorators):
                    if any(word in ast.unparse(d) for d in decorators for word in ("computed", "serializer")):
                        raise _Unknown

        def fill(namespace: dict[str, Any]) -> None:
            for name, value in members.items():  # An enum's namespace watches each assignment.
                namespace[name] = value

        keywords = {str(each.arg): self.value(each.value) for each in node.keywords}
        cls = types.new_class(node.name, tuple(map(self.value, node.bases)), keywords, fill)
        for decorator in node.decorator_list:
            if self.value(getattr(decorator, "func", decorator)) is not dataclasses.dataclass:
                raise _Unknown
            cls = dataclasses.dataclass(cls, kw_only=True)
        return cls
