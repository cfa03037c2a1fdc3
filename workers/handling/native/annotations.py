"""What an annotation asks for. Libraries are recognised by name, so that none is imported for the asking."""

import dataclasses
import datetime
import decimal
import enum
import inspect
import typing
import uuid
from collections.abc import Sequence
from pathlib import PurePath
from types import ModuleType, NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin


class Kind(enum.Enum):
    TEXT = enum.auto()
    TEXTS = enum.auto()  # `str | list[str]`.
    SCALAR = enum.auto()  # Any other single value that a query can spell.
    BYTES = enum.auto()
    IMAGE = enum.auto()
    UPLOAD = enum.auto()
    ARRAY = enum.auto()  # NumPy's or torch's.
    PATH = enum.auto()
    RECORD = enum.auto()  # A pydantic model, a dataclass or a TypedDict.
    LIST = enum.auto()
    REQUEST = enum.auto()
    OTHER = enum.auto()

    __hash__ = object.__hash__  # Each request looks kinds up in sets, and `Enum` hashes in Python.


SCALARS = frozenset({Kind.TEXT, Kind.SCALAR})
FILES = frozenset({Kind.BYTES, Kind.IMAGE, Kind.UPLOAD, Kind.ARRAY})

_SCALAR_TYPES = (int, float, decimal.Decimal, uuid.UUID, datetime.date, datetime.time, datetime.timedelta)
_BY_NAME = {
    "PIL.Image.Image": Kind.IMAGE,
    "numpy.ndarray": Kind.ARRAY,
    "torch.Tensor": Kind.ARRAY,
    "relight.messages.Upload": Kind.UPLOAD,
    "starlette.datastructures.UploadFile": Kind.UPLOAD,
    "relight.messages.Request": Kind.REQUEST,
    "pydantic.root_model.RootModel": Kind.OTHER,
    "pydantic.main.BaseModel": Kind.RECORD,
    "enum.Enum": Kind.SCALAR,
    "builtins.str": Kind.TEXT,
    "builtins.bytes": Kind.BYTES,
}


def bare(annotation: Any) -> Any:
    """Without aliases, `Annotated` or `| None`."""
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        return bare(arguments[0])
    if origin in (Union, UnionType) and len(arguments) == 2 and NoneType in arguments:
        return bare(arguments[arguments[0] is NoneType])
    if type(annotation).__name__ in ("TypeAliasType", "NewType"):
        return bare(getattr(annotation, "__supertype__", None) or annotation.__value__)
    if type(origin).__name__ == "TypeAliasType":  # As NDArray[np.float32] is, from NumPy 2.5.
        return bare(origin.__value__[arguments])
    return annotation


def is_annotated(annotation: Any) -> bool:
    """Whether it, or a member of its union, is `Annotated` or an alias that may be."""
    if get_origin(annotation) in (Union, UnionType):
        return any(map(is_annotated, get_args(annotation)))
    return bare(annotation) is not annotation


def choices_of(annotation: Any) -> list[Any]:
    """The members of a union, or else the annotation alone."""
    if get_origin(annotation := bare(annotation)) not in (Union, UnionType):
        return [annotation]
    return [choice for each in get_args(annotation) for choice in choices_of(each)]


def kind_of(annotation: Any) -> Kind:
    annotation = bare(annotation)
    cls = get_origin(annotation) or annotation
    if cls in (Union, UnionType):
        kinds = {kind_of(member) for member in get_args(annotation) if member is not NoneType}
        if kinds == {Kind.TEXT, Kind.LIST}:
            return Kind.TEXTS
        return Kind.SCALAR if kinds <= SCALARS else Kind.RECORD if kinds == {Kind.RECORD} else Kind.OTHER
    if cls is Literal:
        return Kind.SCALAR
    if cls is list or cls is Sequence:
        return Kind.LIST
    return kind_of_class(cls) if inspect.isclass(cls) else Kind.OTHER


def kind_of_class(cls: type) -> Kind:
    names = class_names(cls)
    if known := next((kind for name, kind in _BY_NAME.items() if name in names), None):
        return known
    if dataclasses.is_dataclass(cls) or hasattr(cls, "__required_keys__"):
        return Kind.RECORD
    if issubclass(cls, PurePath):
        return Kind.PATH
    is_scalar = issubclass(cls, _SCALAR_TYPES) or cls.__module__ == "pydantic.networks"
    return Kind.SCALAR if is_scalar else Kind.OTHER


def class_names(cls: Any) -> set[str]:
    """The full names of a class and its bases."""
    return {f"{base.__module__}.{base.__qualname__}" for base in getattr(cls, "__mro__", ())}


def is_response(value: Any) -> bool:
    """Whether it is one of Starlette's responses."""
    return hasattr(value, "raw_headers") and "starlette.responses.Response" in class_names(type(value))


def item_of(annotation: Any) -> Any:
    """What a list holds, or what an iterator yields."""
    return next(iter(get_args(bare(annotation))), Any)


def hints_of(cls: Any, *, include_extras: bool = False) -> dict[str, Any]:
    """Raises NameError for a class that is imported only under TYPE_CHECKING."""
    attributes = (each for base in reversed(cls.__mro__) for each in vars(base).items())
    nested = {name: value for name, value in attributes if isinstance(value, type)}
    return typing.get_type_hints(cls, localns={cls.__name__: cls} | nested, include_extras=include_extras)


def takes_other_names(annotation: Any) -> bool:
    """Whether it is a model whose own `extra` setting allows or ignores names that it does not have."""
    holders = [
        (cls, name) for cls in choices_of(annotation) for name in ("model_config", "__pydantic_config__")
    ]
    return any(getattr(cls, name, {}).get("extra") in ("allow", "ignore") for cls, name in holders)


def resolve(annotation: Any, namespace: dict[str, Any]) -> Any:
    """An annotation with its strings evaluated. Raises whatever evaluating them does."""
    holder = type("Holder", (), {"__annotations__": {"it": annotation}})
    return _without_modules(typing.get_type_hints(holder, namespace, namespace, include_extras=True)["it"])


def _without_modules(annotation: Any) -> Any:
    """After `from PIL import Image`, `Image` is a module, and people write it for the class."""
    if isinstance(annotation, ModuleType) and annotation.__name__ == "PIL.Image":
        return annotation.Image
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is not None and any(isinstance(each, ModuleType) for each in arguments):
        return origin[tuple(map(_without_modules, arguments))]
    return annotation
