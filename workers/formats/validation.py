"""Pydantic's validation, at a cost that does not grow with the number of mistakes.

Pydantic builds every error before it raises, and an error takes hundreds of times the bytes that caused it.
"""

import contextlib
import functools
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from pydantic import TypeAdapter, ValidationError
from pydantic_core import (
    MISSING,
    ErrorDetails,
    PydanticKnownError,
    SchemaValidator,
    core_schema,
    from_json,
    to_json,
)

from workers.errors import MAX_PROBLEMS

_COLLECTIONS = {"list", "deque", "set", "frozenset", "dict", "frozendict", "ordered-dict", "counter"}
_RECORDS = {"model", "dataclass", "typed-dict"}
_FIELDS = {"model-field", "dataclass-field", "typed-dict-field", "named-tuple-field"}
_PLAIN = {"int", "float", "bool", "str", "list"}
_TEXTS = {"str", "date", "time", "datetime", "timedelta", "uuid"}
_HOLD_SCHEMAS = ("schema", "fields", "choices", "steps", "definitions")  # How such keys end.
_SUMMARY = "record_invalid"
_TOO_MANY = "Input has a missing, unknown or wrong field, among too many to list"
_ERROR_BYTES = 500  # What pydantic needs for one error, beside the names in its path.
_MAX_DETAIL_BYTES = 2**20
_MAX_COPIED_JSON = 2**12


class Validator:
    """Takes and gives what pydantic's own validator does, and stops at the first bad item of a collection.

    It is built from a copy of the core schema, so no class is changed, except a model with an `__init__` of
    its own. With `forbid_unknown`, a record refuses a name that it lacks, unless its own configuration allows
    or ignores such names. The kinds of schema in `lax` are never strict. That is for JSON which was parsed
    already, so with `lax` a union also chooses among the spellings of a text as it does in JSON.
    """

    def __init__(
        self, schema: Mapping[str, Any], *, forbid_unknown: bool = False, lax: Collection[str] = ()
    ) -> None:
        rules = _Rules(forbid_unknown, lax)
        self._detailed = rules.build(schema)
        self._brief = replace(rules, summarises=True).build(schema)
        self._verdict = replace(rules, summarises=True, verdict_only=True).build(schema)
        for cls in rules.with_own_init:  # Pydantic calls that, and it calls the class's validator.
            cls.__pydantic_validator__ = _Rules().build(cls.__pydantic_core_schema__)

    def validate_python(self, value: Any, **options: Any) -> Any:
        return self._run(SchemaValidator.validate_python, value, options)

    def try_json(self, data: str | bytes) -> Any:
        """One pass, whose errors are not fit to be shown."""
        return (self._verdict if len(data) > _MAX_COPIED_JSON else self._brief).validate_json(data)

    def validate_json(self, data: bytes, parsed: Any) -> Any:
        """`parsed` is the same document, as Python's objects."""
        if is_mostly_brackets(data):
            self.validate_python(parsed, strict=False)
        if len(data) > _MAX_COPIED_JSON:
            try:
                return self.try_json(data)
            except ValidationError as error:
                if any(each["type"] == "json_invalid" and not each["loc"] for each in problems(error)):
                    raise
            # Each error in JSON has its own copy of its input, whereas Python's objects are shared, so those
            # are used to name the mistakes. What passes here was wrong only in strict mode.
            self.validate_python(parsed, strict=False)
        return self._run(SchemaValidator.validate_json, data, {})

    def _run(self, method: Callable[..., Any], value: Any, options: Any) -> Any:
        try:
            return method(self._brief, value, **options)
        except ValidationError as error:
            if _hides_few_details(error):
                method(self._detailed, value, **options)
            raise


@functools.cache
def validator_for(shape: Any) -> Validator:
    """For a type that lives as long as the process does."""
    return Validator(TypeAdapter(shape).core_schema)


def is_mostly_brackets(data: bytes) -> bool:
    """Such JSON is checked as Python's objects first. An error in JSON takes 270 bytes for each `[]`."""
    return len(data) > 2**18 and data.count(b"[") + data.count(b"{") > len(data) // 7


def problems(error: ValidationError) -> list[ErrorDetails]:
    """The first few errors, with their `type`, `loc` and `msg`. `error.errors()` would build them all."""
    text = error.json(include_url=False, include_context=False, include_input=False)
    first = text.split(',{"type":', MAX_PROBLEMS)[:MAX_PROBLEMS]  # A quote within a string is escaped.
    found = from_json(',{"type":'.join(first), allow_partial=True)
    return [each | {"loc": tuple(each["loc"])} for each in found]


@dataclass(frozen=True)
class _Rules:
    """How a copy of a schema differs from it.

    A record has no way to stop early, so `summarises` gives one error for those that may be multiplied.
    A union keeps the errors of all its members, a dict copies a key into each error below it, and a record
    that holds itself can have as many fields as the input likes. `verdict_only` keeps as few copies of
    the input as it can, and its errors are not fit to be shown.
    """

    forbid_unknown: bool = False
    lax: Collection[str] = ()
    summarises: bool = False
    verdict_only: bool = False
    with_own_init: set[Any] = field(default_factory=set)  # Such models that `copy` has met.

    def build(self, schema: Mapping[str, Any]) -> SchemaValidator:
        # By default, pydantic would take each model's own validator, and not read our copy of its schema.
        return SchemaValidator(self.copy(schema), _use_prebuilt=False)

    def copy(self, node: Any, multiplied: bool = False) -> Any:
        if isinstance(node, list | tuple):
            return type(node)(self.copy(each, multiplied) for each in node)
        if not isinstance(node, Mapping):
            return node
        if all(isinstance(each, Mapping) for each in node.values()):  # Fields or choices, by name.
            return {name: self.copy(each, multiplied) for name, each in node.items()}
        kind = node.get("type")
        below = multiplied or kind == "union" or "keys_schema" in node or _may_hold_itself(node)
        schema: Any = {k: self.copy(v, below) if k.endswith(_HOLD_SCHEMAS) else v for k, v in node.items()}
        if kind in _COLLECTIONS or "variadic_item_index" in schema:
            schema["fail_fast"] = True
        if schema.get("custom_init"):
            self.with_own_init.add(schema["cls"])
        if kind in self.lax:
            schema["strict"] = False
        if kind in _FIELDS and self.verdict_only and _is_required(schema):
            schema["schema"] = _missed_cheaply(schema["schema"])
            schema["required"] = False  # A TypedDict's field could otherwise have no default.
        if kind == "union" and self.verdict_only:  # Each member's errors are then dropped at once.
            schema |= {"custom_error_type": _SUMMARY, "custom_error_message": _TOO_MANY}
        if kind == "union" and self.lax and schema.get("mode") != "left_to_right":
            return _choosing_as_in_json(schema)
        config = schema.get("config", {})
        if kind in _RECORDS and self.forbid_unknown and "extra_fields_behavior" not in config:
            schema["config"] = config | {"extra_fields_behavior": "forbid"}
            if schema.get("extra_behavior") == "ignore":  # A TypedDict spells out its default.
                del schema["extra_behavior"]
        if multiplied and self.summarises and (kind in _RECORDS or kind == "definition-ref"):
            return _summarised(schema)
        return schema


def _summarised(schema: Any) -> Any:
    """A union of one member, since `custom_error_schema` would also swallow a validator's own exception."""
    return core_schema.union_schema(
        [schema],
        auto_collapse=False,
        mode="left_to_right",
        custom_error_type=_SUMMARY,
        custom_error_message=_TOO_MANY,
        ref=schema.pop("ref", None),
    )


def _choosing_as_in_json(union: Any) -> Any:
    """Only in JSON does pydantic choose within `datetime | str` by how a text is spelt."""
    members = [each[0] if isinstance(each, tuple) else each for each in union["choices"]]
    if len(texts := [each | {"strict": True} for each in members if each["type"] in _TEXTS]) < 2:
        return union
    chooser = SchemaValidator(core_schema.union_schema(texts))

    def choose(value: Any) -> Any:
        with contextlib.suppress(ValueError):
            return chooser.validate_json(to_json(value)) if isinstance(value, str) else value
        return value

    return core_schema.no_info_before_validator_function(choose, union, ref=union.pop("ref", None))


def _is_required(entry: Mapping[str, Any]) -> bool:
    return entry["schema"]["type"] != "default" and False not in (entry.get("required"), entry.get("init"))


def _missed_cheaply(schema: Any) -> Any:
    """Pydantic's error for a missing field copies the whole record, and one for a bad default does not."""
    if schema["type"] not in _PLAIN:  # It might take that default, or show it to a validator.
        schema = core_schema.no_info_after_validator_function(
            _present, core_schema.missing_sentinel_schema(schema)
        )
    return core_schema.with_default_schema(schema, default=MISSING, validate_default=True)


def _present(value: Any) -> Any:
    if value is MISSING:
        raise PydanticKnownError("missing")
    return value


def _may_hold_itself(schema: Mapping[str, Any]) -> bool:
    return schema.get("type") in ("nullable", "default") and schema["schema"]["type"] == "definition-ref"


def _hides_few_details(error: ValidationError) -> bool:
    """Whether it shows signs of summaries, and there is room for all the errors that they may stand for."""
    if error.error_count() * _ERROR_BYTES > _MAX_DETAIL_BYTES:
        return False
    found = error.errors(include_url=False)
    summaries = [each for each in found if each["type"] == _SUMMARY]
    # The label of a union's member names any summary within it.
    if not summaries and not any("union[" in str(each["loc"]) for each in found):
        return False
    try:
        size = sum(_most_bytes(each["input"], len(str(each["loc"]))) for each in summaries)
    except RecursionError:
        return False
    return size <= _MAX_DETAIL_BYTES


def _most_bytes(value: Any, path: int) -> int:
    """What the errors in a value take if all of it is wrong, below a path of this length."""
    own = _ERROR_BYTES + path
    if isinstance(value, dict):
        return own + sum(_most_bytes(each, path + len(str(name))) for name, each in value.items())
    if isinstance(value, list):  # Only one item's errors are kept.
        return max((_most_bytes(each, path) for each in value if isinstance(each, dict | list)), default=own)
    return own
