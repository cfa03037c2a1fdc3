"""An example of a request, made from its schema."""

from typing import Any

from workers.handling.native.inputs import Inputs

Json = dict[str, Any]

MAX_DEPTH = 8
MAX_CHARS = 2**14  # Of one list or text.
IMAGE = (  # 64 by 64 black pixels.
    "data:image/png;base64,iVBORw0KGgoAAAANSUhEUgAAAEAAAABACAIAAAAlC+aJAAAAIklEQVR42u3BAQ0AAADCoP"
    "dPbQ8HFAAAAAAAAAAAAAAA8G4wQAAB7OHIlwAAAABJRU5ErkJggg=="
)

_BY_FORMAT = {
    "date": "2030-01-31",
    "date-time": "2030-01-31T12:00:00Z",
    "time": "12:00:00",
    "duration": "PT1S",
    "uuid": "00000000-0000-4000-8000-000000000000",
    "uri": "https://example.com/",
    "email": "someone@example.com",
}


def example_for(schema: Json, definitions: Json, inputs: Inputs) -> Json:
    """An `example` is worth sending. A `template` only shows the shape, since some part is a wild guess."""
    maker = _Example(definitions)
    value = maker.make(schema, 0)
    try:
        inputs.combine([], {}, value)
    except Exception:  # The handler's own validators run here too.
        maker.guessed = True
    return {"template": value} if maker.guessed else {"example": value, "example_is_made_up": True}


def followed(schema: Json, definitions: Json) -> Json:
    target: Json = definitions.get(schema.get("$ref", "").rpartition("/")[2], {})
    return target | {key: value for key, value in schema.items() if key != "$ref"}


class _Example:
    def __init__(self, definitions: Json) -> None:
        self.guessed = False
        self._definitions = definitions

    def make(self, schema: Json, depth: int) -> Any:
        schema = followed(schema, self._definitions)
        if given := schema.get("examples") or schema.get("enum"):
            return given[0]
        for key in ("example", "const", "default"):
            if schema.get(key) is not None:
                return schema[key]
        if depth > MAX_DEPTH:
            return None
        if choices := schema.get("anyOf") or schema.get("oneOf"):
            return self.make(choices[0], depth + 1)
        match schema.get("type"):
            case "object":
                properties = schema.get("properties", {})
                self.guessed |= not properties and depth > 0
                shown = [
                    name
                    for name, each in properties.items()
                    if name in schema.get("required", ()) or each.get("examples")
                ]
                return {name: self.make(properties[name], depth + 1) for name in shown}
            case "array":
                return self._array(schema, depth)
            case "integer" | "number":
                return _number(schema)
            case "boolean":
                return True
            case "string":
                return self._text(schema)
        self.guessed = True
        return "your input"

    def _array(self, schema: Json, depth: int) -> list[Any]:
        if "prefixItems" in schema:
            return [self.make(each, depth + 1) for each in schema["prefixItems"]]
        item = self.make(schema["items"], depth + 1) if schema.get("items") else 1.0
        count = schema.get("minItems") or 1
        # Only the model knows how many numbers it takes.
        self.guessed |= isinstance(item, int | float) and count != schema.get("maxItems")
        return [item] * (count if count * len(str(item)) <= MAX_CHARS else 1)

    def _text(self, schema: Json) -> str:
        if schema.get("contentMediaType") == "image/*":
            return IMAGE
        if "contentEncoding" in schema or schema.get("format") == "binary":
            self.guessed = True
            return "aGVsbG8="
        text = "hello".ljust(min(schema.get("minLength", 0), MAX_CHARS), "o")
        return _BY_FORMAT.get(schema.get("format", ""), text[: schema.get("maxLength")])


def _number(schema: Json) -> float:
    low = schema.get("minimum", schema.get("exclusiveMinimum"))
    high = schema.get("maximum", schema.get("exclusiveMaximum"))
    if low is not None and high is not None:
        value = (low + high) / 2
    else:
        value = max(low + 1, 1) if low is not None else min(high - 1, 1) if high is not None else 1
    return int(value) if schema["type"] == "integer" else float(value)
