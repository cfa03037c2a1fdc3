"""Pydantic's validation, at a cost that does not grow with the number of mistakes.

Pydantic builds every error before it raises, and an error takes hundreds of times the bytes that caused it.
"""

import functools
from collections.abc import Collection, Mapping
from typing import Any

from pydantic import TypeAdapter, ValidationError
from pydantic_core import ErrorDetails, SchemaValidator, core_schema, from_json

MAX_PROBLEMS = 10  # The most that a refusal names.

_COLLECTIONS = {"list", "deque", "set", "frozenset", "dict", "frozendict", "ordered-dict", "counter"}
_RECORDS = {"model", "dataclass", "typed-dict"}
_HOLD_SCHEMAS = ("schema", "fields", "choices", "steps", "definitions")  # How such keys end.
_SUMMARY = "record_invalid"
_TOO_MANY = "Input has a missing, unknown or wrong field, among too many to list"
_ERROR_BYTES = 500  # What pydantic needs for one error, beside the names in its path.
_MAX_DETAIL_BYTES = 2**20


class Validator:
    """Takes and gives what pydantic's own validator does, and stops at the first bad item of a collection.

    It is built from a copy of the core schema, so no class is changed. With `forbid_unknown`, a record
    refuses a name that it lacks, unless its own configuration allows or ignores such names. The kinds of
    schema in `lax` are never strict.
    """

    def __init__(
        self, schema: Mapping[str, Any], *, forbid_unknown: bool = False, lax: Collection[str] = ()
    ) -> None:
        brief = _Copier(forbid_unknown, lax, summarises=True)
        self._brief = brief.build(schema)
        self._detailed = (
            _Copier(forbid_unknown, lax, summarises=False).build(schema) if brief.summarised else None
        )

    def validate_python(self, value: Any, **options: Any) -> Any:
        try:
            return self._brief.validate_python(value, **options)
        except ValidationError as error:
            if self._detailed and _has_few_details(error):
                self._detailed.validate_python(value, **options)
            raise

    def validate_json(self, data: str | bytes, **options: Any) -> Any:
        try:
            return self._brief.validate_json(data, **options)
        except ValidationError as error:
            if self._detailed and _has_few_details(error):
                self._detailed.validate_json(data, **options)
            raise


@functools.cache
def validator_for(shape: Any) -> Validator:
    """For a type that lives as long as the process does."""
    return Validator(TypeAdapter(shape).core_schema)


def problems(error: ValidationError) -> list[ErrorDetails]:
    """The first few errors, with their `type`, `loc` and `msg`. `error.errors()` would build them all."""
    text = error.json(include_url=False, include_context=False, include_input=False)
    first = text.split(',{"type":', MAX_PROBLEMS)[:MAX_PROBLEMS]  # A quote within a string is escaped.
    found = from_json(',{"type":'.join(first), allow_partial=True)
    return [each | {"loc": tuple(each["loc"])} for each in found]


class _Copier:
    """A record has no way to stop early, so one whose errors may be multiplied can give a summary instead.

    A union keeps the errors of all its members, a dict copies a key into each error below it, and a record
    that holds itself can have as many fields as the input likes.
    """

    def __init__(self, forbid_unknown: bool, lax: Collection[str], *, summarises: bool) -> None:
        self._forbid_unknown, self._lax, self._summarises = forbid_unknown, lax, summarises
        self.summarised = False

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
        if kind in self._lax:
            schema["strict"] = False
        config = schema.get("config", {})
        if kind in _RECORDS and self._forbid_unknown and "extra_fields_behavior" not in config:
            schema["config"] = config | {"extra_fields_behavior": "forbid"}
            if schema.get("extra_behavior") == "ignore":  # A TypedDict spells out its default.
                del schema["extra_behavior"]
        if multiplied and self._summarises and (kind in _RECORDS or kind == "definition-ref"):
            self.summarised = True
            ref = schema.pop("ref", None)
            return core_schema.custom_error_schema(schema, _SUMMARY, custom_error_message=_TOO_MANY, ref=ref)
        return schema


def _may_hold_itself(schema: Mapping[str, Any]) -> bool:
    return schema.get("type") in ("nullable", "default") and schema["schema"]["type"] == "definition-ref"


def _has_few_details(error: ValidationError) -> bool:
    """Whether there is room for all the errors that its summaries may stand for."""
    if error.error_count() * _ERROR_BYTES > _MAX_DETAIL_BYTES:
        return False
    summaries = (each for each in error.errors(include_url=False) if each["type"] == _SUMMARY)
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
