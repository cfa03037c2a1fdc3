"""The inputs that a model takes, from the JSON Schema that it publishes."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from workers.description import Json


@dataclass(frozen=True)
class Signature:
    """It has no inputs for a handler without annotations, which is given each row as it is."""

    inputs: dict[str, Json] = field(default_factory=dict)  # The main one comes first.
    required: tuple[str, ...] = ()

    @classmethod
    def of(cls, names: Sequence[str], schema: Json | None, root: Json | None = None) -> "Signature":
        """`names` are those of its v2 metadata. `root` is the document that references point into."""
        if schema is None:
            return cls()
        root = root or schema
        if "properties" not in (schema := _followed(schema, root)):  # A batch's item is the whole request.
            return cls(dict.fromkeys(names[:1], schema), tuple(names[:1]))
        inputs = {name: _followed(each, root) for name, each in schema["properties"].items()}
        required = list(schema.get("required", ()))
        first = next(iter(inputs), "")
        if first not in names and "properties" in inputs.get(first, {}):  # A client names a record's fields.
            record = inputs.pop(first)
            inputs = {name: _followed(each, root) for name, each in record["properties"].items()} | inputs
            required = [*record.get("required", ()), *(name for name in required if name != first)]
        return cls({name: inputs[name] for name in [*names, *inputs] if name in inputs}, tuple(required))

    def is_numeric(self, name: str) -> bool:
        """A decimal's schema also allows text. An `int | str` is given text as it is."""
        types = self._types(name)
        return "number" in types or ("integer" in types and "string" not in types)

    def takes_null(self, name: str) -> bool:
        return not self._types(name).isdisjoint({"null", None})

    def takes_object(self, name: str) -> bool:
        return not self._types(name).isdisjoint({"object", None})

    def _types(self, name: str) -> set[str | None]:
        """None stands for any type."""
        schema = self.inputs.get(name, {})
        return {each.get("type") for each in schema.get("anyOf", [schema])}


def _followed(schema: Json, root: Json) -> Json:
    if "$ref" not in schema:
        return schema
    target = root
    for key in schema["$ref"].split("/")[1:]:
        target = target.get(key, {})
    return target
