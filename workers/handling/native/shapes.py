"""What each place in a request or a result holds, and under which names.

Pydantic's core schema is the source, since that is what validates: it has every alias, however that was
declared, and it has seen through generics, root models and custom types.
"""

import enum
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, get_args, get_origin

import pydantic

from workers.formats import codec
from workers.handling.native.annotations import FILES, Kind, bare, choices_of, hints_of, kind_of

Schema = Mapping[str, Any]
Path = Sequence[str | int]

_ANY: Schema = {"type": "any"}
_AS_JSON: dict[str, Any] = {"mode": "json", "by_alias": True, "warnings": "error", "fallback": codec.plain}
_AS_ARRAYS = (Kind.LIST, Kind.SCALAR)  # An array may stand for these, which pydantic does not know.
_SERIES = ("list", "set", "frozenset", "deque", "generator", "tuple", "named-tuple")
_MAPPINGS = ("dict", "frozendict", "ordered-dict", "counter")
_RECORDS = ("model-fields", "dataclass-args", "typed-dict")
_OWN_TYPES = ("any", "none", "bool", "int", "float", "decimal", "str", "bytes", "json", "timedelta")
_TYPES = (
    {name: name for name in _OWN_TYPES}
    | dict.fromkeys(_SERIES, "list")
    | dict.fromkeys(_MAPPINGS + _RECORDS, "dict")
)


class Shape:
    """One place, with the members of a union merged. What a type does not describe takes anything."""

    def __init__(self, annotation: Any, leaves: Sequence[Schema], in_model: bool = False) -> None:
        self.annotation = bare(annotation)
        self.in_model = in_model  # Whether the nearest record around it is a pydantic model.
        choices = [choice for leaf in leaves for choice in _choices(leaf)]  # Of enums and literals.
        self.choices = {str(each): each for each in sorted(choices, key=lambda each: isinstance(each, str))}
        # Those of `_TYPES`, or "spelt" for any other that JSON writes as a string, such as a date.
        self.types = {_TYPES.get(leaf["type"], "spelt") for leaf in leaves if not _choices(leaf)}
        self.types |= {type_of(each) for each in choices if not isinstance(each, str)}
        self.takes_lists = "list" in self.types
        # Whether any text is a value as it stands, and never the spelling of another.
        self.takes_text = bool(self.types & {"str", "bytes", "json", "any"})
        self.has_own_reader = any(leaf.get("has_own_reader") for leaf in leaves)  # A validator runs first.
        self.has_own_writer = any(leaf.get("has_own_writer") for leaf in leaves)  # A serializer runs last.
        self.has_own_init = any(leaf.get("custom_init") for leaf in leaves)
        self.is_encoded = any(leaf.get("is_encoded") for leaf in leaves)  # As `Base64Bytes` is.
        # Whether an object here may have only the names in `members`.
        self.is_closed = "dict" in self.types and not any(map(_takes_other_names, leaves))
        self.is_union = sum(leaf["type"] != "none" for leaf in leaves) > 1
        self.is_constrained = any(leaf.get("min_length") or leaf.get("pattern") for leaf in leaves)
        self.kind = kind_of(annotation)
        if self.kind is Kind.OTHER and self.types & {"list", "dict", "any"} == {"list"}:
            self.kind = Kind.TEXTS if "str" in self.types else Kind.LIST
        self.members: dict[str, Shape] = {}  # A record's fields, under every name that works.
        self.names: dict[str, list[str]] = {}  # Those names, under the one that is published.
        self.required: list[str] = []
        self.places: list[Shape] = []  # A tuple's items.
        self.items: Shape | None = None  # Any further items.
        self.values: Shape | None = None  # A dict's.

    def at(self, key: str | int) -> "Shape":
        if isinstance(key, str):
            return self.members.get(key) or self.values or ANYTHING
        return self.places[key] if key < len(self.places) else self.items or ANYTHING

    @cached_property
    def has_files(self) -> bool:
        return any(each.kind in FILES for each in self.within())

    def within(self) -> set["Shape"]:
        """This place and all those below it."""
        found, waiting = set(), [self]
        while waiting:
            if (each := waiting.pop()) not in found:
                found.add(each)
                waiting += filter(None, [*each.members.values(), *each.places, each.items, each.values])
        return found


def shape_of_input(schema: Schema) -> Shape:
    return _Builder(sending=False).shape(Any, [schema])


def shape_of_result(annotation: Any) -> Shape:
    adapter = result_adapter(annotation)
    return (
        _Builder(sending=True).shape(list[annotation], [adapter.core_schema]).at(0) if adapter else ANYTHING
    )


def result_adapter(annotation: Any) -> pydantic.TypeAdapter[Any] | None:
    """For a list of results, since pydantic refuses a configuration for a model, which has its own."""
    try:
        config = pydantic.ConfigDict(arbitrary_types_allowed=True)
        adapter = pydantic.TypeAdapter(list[annotation], config=config)
        adapter.rebuild()
    except (pydantic.PydanticUserError, NameError):  # A result is sent whether or not pydantic knows it.
        return None
    return adapter


def own_writer(annotation: Any) -> Callable[[Any], Any] | None:
    """The user's serializer of a value as a whole, if any. It raises ValueError for the wrong type."""
    if not shape_of_result(annotation).has_own_writer:
        return None
    adapter: Any = result_adapter(annotation)
    may_be_array = kind_of(annotation) in _AS_ARRAYS

    def write(value: Any) -> Any:
        value = codec.plain(value) if may_be_array and hasattr(value, "tolist") else value
        return adapter.dump_python([value], **_AS_JSON)[0]

    return write


class Sending:
    """What pydantic's annotations and decorators say about sending a dataclass or a TypedDict."""

    def __init__(self, record: Any) -> None:
        self.names: dict[str, str | None] = {}  # What each field is sent as, or None if it is excluded.
        self.written: set[str] = set()  # The fields that the user's own code writes, computes or leaves out.
        self._cls: Any = get_origin(record) or record
        self._adapter: Any = result_adapter(record)
        builder = _Builder(sending=True)
        lists = builder.leaves(self._adapter.core_schema) if self._adapter else ()
        for leaf in (leaf for each in lists for leaf in builder.leaves(each["items_schema"])):
            self.written |= {each["property_name"] for each in leaf.get("computed_fields", ())}
            for name, field in _fields(leaf).items():
                self.names[name] = _sent_name(name, field)
                if _is_written(field, builder.shape(Any, [field["schema"]])):
                    self.written.add(name)
        kinds = {name: kind_of(hint) for name, hint in hints_of(self._cls).items()}
        self._plain = {name for name in self.written if kinds.get(name) in _AS_ARRAYS}

    def write(self, fields: dict[str, Any]) -> dict[str, Any]:
        """The `written` ones, as JSON has them. Raises ValueError for a value of the wrong type."""
        arrays = (name for name in self._plain if hasattr(fields.get(name), "tolist"))
        record: Any = fields | {name: codec.plain(fields[name]) for name in arrays}
        if not issubclass(self._cls, dict):  # It is a dataclass.
            values, record = record, object.__new__(self._cls)  # Its `__post_init__` must not run again.
            for name, value in values.items():
                object.__setattr__(record, name, value)
        (written,) = self._adapter.dump_python([record], include={0: self.written}, **_AS_JSON)
        return dict(written)


def paths_of(name: str, field: Schema, config: Schema) -> list[Path]:
    """Where a request may have a field's value. Plain names come first."""
    alias = field.get("validation_alias") if config.get("validate_by_alias", True) else None
    if alias is None:
        return [[name]]
    paths = [[alias]] if isinstance(alias, str) else alias if isinstance(alias[0], list) else [alias]
    return sorted([*paths, [name]] if config.get("validate_by_name") else paths, key=len)


def type_of(value: Any) -> str:
    """The one of a shape's `types` that a value of JSON has."""
    names = {type(None): "none", bool: "bool", int: "int", float: "float", list: "list", dict: "dict"}
    return next((name for cls, name in names.items() if isinstance(value, cls)), "spelt")


class _Builder:
    def __init__(self, *, sending: bool) -> None:
        self._sending = sending
        self._definitions: dict[str, Schema] = {}
        # A type may hold itself. The schemas are kept, so that no other takes their ids.
        self._shapes: dict[Any, tuple[Shape, Sequence[Schema]]] = {}

    def shape(self, annotation: Any, schemas: Sequence[Schema], in_model: bool = False) -> Shape:
        key = repr(annotation), in_model, frozenset(map(id, schemas))
        if key not in self._shapes:
            leaves = [leaf for schema in schemas for leaf in self.leaves(schema)]
            self._shapes[key] = (shape := Shape(annotation, leaves, in_model)), schemas
            self._add_items(shape, [_items(leaf) for leaf in leaves if leaf["type"] in _SERIES])
            self._add_members(shape, leaves)
        return self._shapes[key][0]

    def leaves(self, schema: Schema) -> Iterator[Schema]:
        """The choices in a schema, without what is wrapped around them."""
        self._definitions |= {each["ref"]: each for each in schema.get("definitions", ())}
        inner: Any
        match schema:
            case {"serialization": {"function": write}} if self._sending and _is_users(write, schema):
                sent = schema["serialization"].get("return_schema", {**schema, "serialization": {}})
                yield from ({"has_own_writer": True, **leaf} for leaf in self.leaves(sent))
                return
            case {"serialization": {"return_schema": sent}} if self._sending:
                inner = [sent]
            case {"type": "definition-ref"}:
                inner = [self._definitions[schema["schema_ref"]]]
            case {"type": "nullable"}:
                inner = [schema["schema"], {"type": "none"}]
            case {"type": "union"}:
                inner = [each[0] if isinstance(each, tuple) else each for each in schema["choices"]]
            case {"type": "tagged-union"}:
                inner = schema["choices"].values()
            case {"type": "model" | "dataclass"}:  # Its fields are told what they belong to.
                owner = {key: schema[key] for key in ("cls", "config", "custom_init") if key in schema}
                yield from ({**owner, **leaf} for leaf in self.leaves(schema["schema"]))
                return
            case {"type": "function-before" | "function-wrap" | "function-plain"}:
                yield from ({"has_own_reader": True, **leaf} for leaf in self.leaves(_validated_by(schema)))
                return
            case {"type": "function-after", "function": {"function": after}} if _decodes_bytes(after):
                inner = [{**schema["schema"], "is_encoded": True}]
            case {"type": "any", "serialization": {"schema": one}}:  # Its validation is skipped.
                inner = [one]
            case {"json_schema": one} | {"lax_schema": one} | {"steps": [one, *_]}:
                inner = [one]
            case {"schema": one} if schema["type"] != "json" or self._sending:
                inner = [one]
            case _:
                yield schema
                return
        for each in inner:
            yield from self.leaves(each)

    def _add_items(self, shape: Shape, series: list[tuple[list[Schema], list[Schema]]]) -> None:
        for index in range(max((len(places) for places, _ in series), default=0)):
            schemas = [each for places, rest in series for each in places[index : index + 1] or rest]
            shape.places.append(self.shape(_argument(shape.annotation, index), schemas, shape.in_model))
        if schemas := [each for _, rest in series for each in rest]:
            shape.items = self.shape(_argument(shape.annotation, -1), schemas, shape.in_model)

    def _add_members(self, shape: Shape, leaves: list[Schema]) -> None:
        held = [leaf.get("values_schema", _ANY) for leaf in leaves if leaf["type"] in _MAPPINGS]
        if held:
            shape.values = self.shape(_argument(shape.annotation, -1), held, shape.in_model)
        schemas: dict[str, list[Schema]] = {}
        owners: dict[str, tuple[Any, bool]] = {}
        for leaf in (leaf for leaf in leaves if leaf["type"] in _RECORDS):
            hints = _hints(leaf.get("cls"))
            for name, field in self._fields_in(leaf).items():
                paths = [[name]] if self._sending else paths_of(name, field, leaf.get("config", {}))
                names = [str(path[0]) for path in paths]
                shape.names.setdefault(names[0], names)
                if field.get("required", True) and field["schema"]["type"] != "default":
                    shape.required.append(names[0])
                for first, (_, *rest) in zip(names, paths, strict=True):
                    schemas.setdefault(first, [*held]).append(_nested(field["schema"], rest))
                    hint = Any if rest else hints.get(field["name"], Any)
                    owners[first] = hint, leaf["type"] == "model-fields"
        for name, (annotation, in_model) in owners.items():
            shape.members[name] = self.shape(annotation, schemas[name], in_model)

    def _fields_in(self, record: Schema) -> dict[str, Schema]:
        fields = _fields(record)
        if not self._sending:
            return fields | {name: each for name, each in _of_init(record).items() if name not in fields}
        sent = {alias: field for name, field in fields.items() if (alias := _sent_name(name, field))}
        for each in record.get("computed_fields", ()):
            name = each["property_name"]
            sent[each.get("alias", name)] = {"name": name, "schema": each["return_schema"]}
        return sent


def _validated_by(function: Schema) -> Schema:
    """What a validator takes. Of a plain one's annotation, only its serializer keeps the schema."""
    declared = function.get("json_schema_input_schema", _ANY)
    plain = function.get("serialization", {}).get("schema", _ANY) if declared["type"] == "any" else declared
    found: Schema = function.get("schema", plain)
    return found


def _is_users(serializer: Any, schema: Schema) -> bool:
    """Not pydantic's own for a type such as `Path`, nor a model's, which is applied with the model."""
    is_pydantics = (getattr(serializer, "__module__", None) or "").startswith("pydantic")
    return not is_pydantics and not (schema["type"] == "model" and _is_method(serializer, schema["cls"]))


def _is_method(function: Any, cls: type) -> bool:
    return any(function is each for base in cls.__mro__ for each in vars(base).values())


def _is_written(field: Schema, shape: Shape) -> bool:
    """Whether the user's code decides how a field is sent. A record within it is asked for itself."""
    within = shape.within()
    if any(each.members for each in within):
        return shape.has_own_writer
    return "serialization_exclude_if" in field or any(each.has_own_writer for each in within)


def _decodes_bytes(validator: Any) -> bool:
    return isinstance(getattr(validator, "__self__", None), pydantic.EncodedBytes)


def _takes_other_names(leaf: Schema) -> bool:
    is_open = leaf["type"] in (*_MAPPINGS, "any") or leaf.get("has_own_reader") or "extras_schema" in leaf
    return bool(is_open) or leaf.get("config", {}).get("extra_fields_behavior") in ("allow", "ignore")


def _of_init(record: Schema) -> dict[str, Schema]:
    """The parameters that a model's own `__init__` names, as fields that take anything."""
    if not record.get("custom_init"):
        return {}
    _, *parameters = inspect.signature(record["cls"].__init__).parameters.values()
    names = [each.name for each in parameters if each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY)]
    return {name: {"name": name, "schema": _ANY, "required": False} for name in names}


def _choices(leaf: Schema) -> list[Any]:
    found = leaf.get("expected") or leaf.get("members", ())
    return [each.value if isinstance(each, enum.Enum) else each for each in found]


def _items(series: Schema) -> tuple[list[Schema], list[Schema]]:
    """The schemas of the items that have a place, and that of any further ones."""
    if series["type"] == "named-tuple":
        return [field["schema"] for field in series["fields"]], []
    if series["type"] != "tuple":
        return [], [series.get("items_schema", _ANY)]
    count = series.get("variadic_item_index", len(series["items_schema"]))
    return series["items_schema"][:count], series["items_schema"][count:]


def _fields(record: Schema) -> dict[str, Schema]:
    fields = record.get("fields", ())
    if isinstance(fields, Mapping):
        return {name: field | {"name": name} for name, field in fields.items()}
    return {field["name"]: field for field in fields}


def _sent_name(name: str, field: Schema) -> str | None:
    return None if field.get("serialization_exclude") else field.get("serialization_alias", name)


def _nested(schema: Schema, path: Path) -> Schema:
    """The schema of a value that has this one at the end of the path."""
    for part in reversed(path):
        if isinstance(part, int):
            schema = {"type": "list", "items_schema": schema}
        else:
            schema = {"type": "typed-dict", "fields": {part: {"schema": schema}}}
    return schema


def _hints(record: Any) -> dict[str, Any]:
    """A core schema does not keep an array's dtype, so the annotations are followed beside it."""
    if fields := getattr(record, "__pydantic_fields__", None):
        return {name: field.annotation for name, field in fields.items()}
    return hints_of(record) if record and fields is None else {}


def _argument(container: Any, index: int) -> Any:
    arguments = [each for each in get_args(container) if each is not Ellipsis]
    return arguments[index] if len(choices_of(container)) == 1 and max(index, 0) < len(arguments) else Any


ANYTHING = Shape(Any, [_ANY])
