"""Apply a return annotation, so that a reply holds only the fields that its type declares.

An annotation with no pydantic model, dataclass, TypedDict or serializer in it costs nothing.
"""

import dataclasses
import sys
import typing
from collections.abc import AsyncIterable, Callable, Iterable, Mapping
from functools import cache, partial
from typing import TYPE_CHECKING, Any, NotRequired, Union, get_args, get_origin

from workers.handling.native.annotations import (
    Kind,
    bare,
    choices_of,
    hints_of,
    is_annotated,
    is_response,
    item_of,
    kind_of_class,
)

if TYPE_CHECKING:
    from workers.handling.native.shapes import Sending

# Raises TypeError for a result that does not fit. The message holds none of the result's values.
Filter = Callable[[Any], Any]

_MISSING: Any = object()
_union: Any = Union  # Type checkers expect its members to be written out.


class Narrowed:
    """An instance of a subclass, with the serializer of the pydantic class that was declared."""

    def __init__(self, value: Any, serializer: Any) -> None:
        self.value = value
        self.serializer = serializer


def result_filter(annotation: Any) -> Filter | None:
    """None if the annotation hides nothing. An error and one of Starlette's responses pass as they are."""
    if (narrow := _Filters().of(annotation)) is None:
        return None

    def narrow_result(value: Any) -> Any:
        return value if type(value) is not annotation and _is_answer(value) else narrow(value)

    return narrow_result


def piece_of(annotation: Any) -> Any:
    """What each piece is, if a function with this return annotation gives an iterator."""
    members = [each for each in choices_of(annotation) if _class_of(each) is not object] or [Any]
    series = [item_of(each) for each in members if _is_series(_class_of(each))]
    return _union[tuple(series or members)]


class _Filters:
    def __init__(self) -> None:
        self._records: dict[Any, Filter] = {}  # A dataclass or a TypedDict may hold itself.

    def of(self, annotation: Any) -> Filter | None:
        if write := _own_writer(annotation):
            return partial(_as_written, write)
        annotation = bare(annotation)
        cls, arguments = _class_of(annotation), get_args(annotation)
        if len(choices := choices_of(annotation)) > 1:
            return self._of_union(choices)
        if _is_pydantic(cls):
            return _of_pydantic(cls)
        if _is_record(cls):
            return self._records.get(annotation) or self._of_record(annotation)
        if issubclass(cls, tuple) and Ellipsis not in arguments:
            places = [self.of(each) for each in arguments or hints_of(cls).values()]
            return partial(_by_place, places) if any(places) else None
        if issubclass(cls, Mapping) and len(arguments) == 2 and (held := self.of(arguments[1])):
            return partial(_each_value, held)
        if _is_series(cls) and arguments and (item := self.of(arguments[0])):
            return partial(_each_item, item)
        return None

    def _of_record(self, annotation: Any) -> Filter:
        cls, members = _class_of(annotation), dict[str, Filter | None]()
        sending, hints = _sending(annotation), hints_of(cls)
        sent, written = (sending.names, sending.written) if sending else ({}, set())
        narrow: Filter = partial(_as_record, cls, members, _defaults(cls), sent)
        if sending and written:
            narrow = partial(_with_serializers, cls, narrow, sending)
        self._records[annotation] = narrow
        given = dict(zip(getattr(cls, "__parameters__", ()), get_args(annotation), strict=False))
        for name in _names(cls):
            if sent.get(name, name):
                members[name] = None if name in written else self.of(_bound(hints.get(name, Any), given))
        return narrow

    def _of_union(self, members: list[Any]) -> Filter | None:
        if Any in members or object in members:
            return None
        by_class = {_class_of(each): self.of(each) for each in members}
        # A value's class cannot tell `list[A]` from `list[B]`, so each of its items chooses for itself.
        if items := [item_of(each) for each in members if _class_of(each) is list]:
            by_class[list] = self.of(list[_union[tuple(items)]])  # type: ignore[misc]
        if held := [(Any, *get_args(each))[-1] for each in members if _class_of(each) is dict]:
            by_class[dict] = self.of(dict[Any, _union[tuple(held)]])  # type: ignore[misc]
        by_class.pop(object, None)
        return partial(_as_member, by_class) if any(by_class.values()) else None


def _of_pydantic(cls: Any) -> Filter:
    from workers.formats.validation import Validator  # An untyped handler does without pydantic.

    # A class that refers to a later one has no schema until it is used.
    return partial(_as_pydantic, cls, cache(lambda: Validator(cls.__pydantic_core_schema__)))


def _sending(record: Any) -> "Sending | None":
    if "pydantic" not in sys.modules:  # Only pydantic can have given a field an alias or a serializer.
        return None
    from workers.handling.native.shapes import Sending

    return Sending(record)


def _own_writer(annotation: Any) -> Filter | None:
    if "pydantic" not in sys.modules or not is_annotated(annotation):
        return None
    from workers.handling.native.shapes import own_writer

    return own_writer(annotation)


def _as_written(write: Filter, value: Any) -> Any:
    try:
        return None if value is None else write(value)
    except ValueError:  # Its message may hold a value.
        raise _misfit(value, "serializer") from None


def _as_pydantic(cls: Any, validator: Callable[[], Any], value: Any) -> Any:
    if type(value) is cls or value is None:
        return value
    if isinstance(value, cls):
        return Narrowed(value, cls.__pydantic_serializer__)
    if not hasattr(cls, "model_validate") and _has_fields(value):  # A dataclass reads no attributes.
        value = {name: found for name in _names(cls) if (found := _field(value, name)) is not _MISSING}
    try:
        return validator().validate_python(value, from_attributes=True, by_name=True)
    except ValueError as error:
        from workers.formats.validation import problems

        first = problems(error)[0]  # type: ignore[arg-type]
        place = ".".join(map(str, first["loc"]))
        raise _misfit(value, cls.__name__, f"{place}: {first['type']}" if place else "") from None


def _as_record(
    cls: type,
    members: dict[str, Filter | None],
    defaults: dict[str, Any],
    sent: Mapping[str, Any],
    value: Any,
) -> Any:
    """A dataclass or a TypedDict becomes a dict of its fields."""
    if value is None:
        return None
    if type(value) is not cls and not _has_fields(value):
        raise _misfit(value, cls.__name__)
    record = {}
    for name, narrow in members.items():
        key = sent.get(name, name)
        if (found := _field(value, name)) is _MISSING and (found := _field(value, key)) is _MISSING:
            if name not in defaults:
                raise _misfit(value, cls.__name__, f"{name}: missing")
            found = defaults[name]()
        if found is not _MISSING:
            record[key] = narrow(found) if narrow else found
    return record


def _with_serializers(cls: type, narrow: Filter, sending: "Sending", value: Any) -> Any:
    """Pydantic writes only the fields that have a serializer, so the others may still be files or arrays."""
    if (record := narrow(value)) is None:
        return None
    fields = {name: record[key] for name, key in sending.names.items() if key in record}
    # A serializer may read any other field, even one that is not sent.
    fields |= {name: found for name in sending.names if (found := _field(value, name)) is not _MISSING}
    try:
        written = sending.write(fields)
    except ValueError:  # Its message may hold a value.
        raise _misfit(value, cls.__name__, f"a serializer of {', '.join(sorted(sending.written))}") from None
    left_out = {sending.names.get(name) for name in sending.written} - written.keys()
    return {key: each for key, each in (record | written).items() if key not in left_out}


def _as_member(by_class: dict[type, Filter | None], value: Any) -> Any:
    """The member that is the value's nearest class decides, or else the one that has most of its fields."""
    for cls in type(value).__mro__:
        if cls in by_class:
            return narrow(value) if (narrow := by_class[cls]) else value
    if not (_has_fields(value) or isinstance(value, list | tuple | set | frozenset)):
        return value
    for cls in sorted(by_class, key=lambda cls: -sum(_field(value, n) is not _MISSING for n in _names(cls))):
        if narrow := by_class[cls]:
            try:
                return narrow(value)
            except TypeError:
                continue
        if not _is_record(cls) and isinstance(value, list | tuple) and _is_series(cls):
            return value
    raise _misfit(value, " | ".join(cls.__name__ for cls in by_class))


def _each_item(narrow: Filter, value: Any) -> Any:
    if isinstance(value, str | bytes | Mapping) or not isinstance(value, Iterable | None):
        raise _misfit(value, "list")
    return None if value is None else list(map(narrow, value))


def _each_value(narrow: Filter, value: Any) -> Any:
    if not isinstance(value, Mapping | None):
        raise _misfit(value, "dict")
    return None if value is None else {key: narrow(each) for key, each in value.items()}


def _by_place(places: list[Filter | None], value: Any) -> Any:
    if value is None:
        return None
    if not isinstance(value, list | tuple) or len(value) != len(places):
        raise _misfit(value, f"tuple of {len(places)}")
    return [narrow(each) if narrow else each for narrow, each in zip(places, value, strict=True)]


def _misfit(value: Any, wanted: str, problem: str = "") -> TypeError:
    message = f"a {type(value).__name__} does not fit the return annotation's {wanted}"
    return TypeError(f"{message} ({problem})" if problem else message)


def _is_answer(value: Any) -> bool:
    return isinstance(value, Exception) or is_response(value)


def _has_fields(value: Any) -> bool:
    """Whether it is a mapping or an object with attributes, and no list, text, number, array or file."""
    if isinstance(value, Mapping) or hasattr(value, "_fields"):
        return True
    is_plain = value is None or isinstance(value, list | tuple | set | frozenset) or hasattr(value, "tolist")
    return not is_plain and kind_of_class(type(value)) in (Kind.RECORD, Kind.OTHER)


def _field(value: Any, name: str) -> Any:
    return value.get(name, _MISSING) if isinstance(value, Mapping) else getattr(value, name, _MISSING)


# What an annotation declares.


def _class_of(annotation: Any) -> Any:
    cls = get_origin(annotation) or annotation
    return cls if isinstance(cls, type) and cls is not Any else object


def _is_pydantic(cls: type) -> bool:
    return "__pydantic_fields__" in vars(cls)  # `BaseModel` itself has none, and stands for any model.


def _is_record(cls: type) -> bool:
    return _is_pydantic(cls) or dataclasses.is_dataclass(cls) or hasattr(cls, "__required_keys__")


def _is_series(cls: type) -> bool:
    is_other = issubclass(cls, str | bytes | Mapping) or _is_record(cls)
    return issubclass(cls, Iterable | AsyncIterable) and not is_other


def _names(cls: Any) -> list[str]:
    if dataclasses.is_dataclass(cls):
        return [field.name for field in dataclasses.fields(cls)]
    return list(vars(cls).get("__pydantic_fields__", cls.__annotations__)) if _is_record(cls) else []


def _defaults(cls: Any) -> dict[str, Callable[[], Any]]:
    """For each field that a result may lack, what takes its place."""
    if not dataclasses.is_dataclass(cls):
        hints = hints_of(cls, include_extras=True)
        optional = {*cls.__optional_keys__, *(n for n in hints if get_origin(hints[n]) is NotRequired)}
        return dict.fromkeys(optional, lambda: _MISSING)
    defaults: dict[str, Callable[[], Any]] = {}
    for field in dataclasses.fields(cls):
        if field.default_factory is not dataclasses.MISSING:
            defaults[field.name] = field.default_factory
        elif field.default is not dataclasses.MISSING:
            defaults[field.name] = partial(getattr, field, "default")
    return defaults


def _bound(hint: Any, given: dict[Any, Any]) -> Any:
    """A field's annotation, with the arguments of its generic class filled in."""
    if isinstance(hint, typing.TypeVar):
        return given.get(hint, Any)
    variables = getattr(hint, "__parameters__", ()) if get_origin(hint) else ()
    return hint[tuple(given.get(each, Any) for each in variables)] if variables else hint
