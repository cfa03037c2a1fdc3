"""What a typed handler takes and gives, as JSON Schema by media type, with an example of a request."""

from typing import Any, get_origin

import orjson
from pydantic.json_schema import GenerateJsonSchema

from workers.description import Json
from workers.handling.native import results
from workers.handling.native.annotations import (
    FILES,
    SCALARS,
    Kind,
    choices_of,
    class_names,
    kind_of,
    kind_of_class,
)
from workers.handling.native.functions import STREAMS, Function
from workers.handling.native.inputs import Inputs
from workers.handling.native.shapes import ANYTHING, Shape, paths_of, result_adapter

_BINARY = {"type": "string", "format": "binary"}
_IN_JSON: dict[Kind, Json] = {
    Kind.IMAGE: {"type": "string", "contentEncoding": "base64", "contentMediaType": "image/*"},
    Kind.UPLOAD: {"type": "string", "contentEncoding": "base64"},
    Kind.ARRAY: {"type": "array", "items": {}, "description": "Numbers, nested to the array's shape."},
}
_AS_BODY = {Kind.IMAGE: "image/*", Kind.ARRAY: results.NPY, Kind.BYTES: "*/*", Kind.UPLOAD: "*/*"}
_AS_REPLY = {Kind.IMAGE: "image/png", Kind.BYTES: results.BINARY, Kind.UPLOAD: "*/*", Kind.PATH: "*/*"}

MAX_EXAMPLE_DEPTH = 8
MAX_EXAMPLE_CHARS = 2**14  # Of one list or text.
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


class _WithFiles(GenerateJsonSchema):
    def is_instance_schema(self, schema: Any) -> Json:
        return dict(_IN_JSON.get(kind_of_class(schema["cls"]), {}))

    def handle_invalid_for_json_schema(self, schema: Any, error_info: str) -> Json:
        return {}

    def emit_warning(self, kind: Any, detail: str) -> None:
        """A default that is not JSON is left out of the schema, which needs no remark."""

    def _named_required_fields_schema(self, named_required_fields: Any) -> Json:
        """Pydantic lists a field that has an `AliasPath` under its own name, which a request cannot use."""
        fields: dict[Any, Any] = {}
        config = self._config.core_config(None)
        for name, required, field in named_required_fields:
            first, *rest = paths_of(name, field, config)[0] if self.mode == "validation" else [name]
            if rest:
                field = {
                    "type": field["type"],
                    "schema": {"type": "list" if type(rest[0]) is int else "dict"},
                }
            fields[first] = first, required or (first in fields and fields[first][1]), field
        return super()._named_required_fields_schema(list(fields.values()))


def describe(predict: Function, inputs: Inputs) -> Json:
    """The fields of a `Description` that the annotations tell."""
    document = inputs.adapter.json_schema(schema_generator=_WithFiles)
    definitions = document.get("$defs", {})
    if inputs.is_whole:
        document = _followed(document["properties"][inputs.first], definitions) | _only(document, "$defs")
    takes, query = {results.JSON: document} if inputs.count else {}, None
    properties, required = document.get("properties", {}), document.get("required", [])
    shapes = {name: inputs.named.get(name, ANYTHING) for name in [*properties, inputs.for_body]}
    if parts := {
        name: _part(shapes[name], each) for name, each in properties.items() if _holds_files(shapes[name])
    }:
        takes = {"multipart/form-data": document | {"properties": properties | parts}} | takes
    others = {name: schema for name, schema in properties.items() if name != inputs.for_body}
    scalars = {name: schema for name, schema in others.items() if shapes[name].kind in SCALARS}
    kind = shapes[inputs.for_body].kind
    if kind in (*_AS_BODY, Kind.TEXT, Kind.TEXTS) and (others.keys() & set(required)) <= scalars.keys():
        takes |= {_AS_BODY[kind]: _BINARY} if kind in _AS_BODY else {"text/plain": {"type": "string"}}
        query = {name: _followed(schema, definitions) for name, schema in scalars.items()}
    found = {"input": takes, "query": query, "output": _output(predict), "doc": predict.doc}
    return dict(orjson.loads(results.to_json(found | _example_for(document, definitions, inputs))))


def _holds_files(shape: Shape) -> bool:
    return (shape.at(0) if shape.kind is Kind.LIST else shape).kind in FILES


def _part(shape: Shape, schema: Json) -> Json:
    """A file's schema in a form."""
    is_list = shape.kind is Kind.LIST
    media_type = _AS_BODY[(shape.at(0) if is_list else shape).kind]
    file = _BINARY | {"contentMediaType": media_type}
    return _only(schema, "title", "description") | ({"type": "array", "items": file} if is_list else file)


def _output(predict: Function) -> Json:
    returns, choices = predict.returns, choices_of(predict.returns)
    wholes = [each for each in choices if get_origin(each) not in STREAMS]
    if may_stream := len(choices) > len(wholes) == 1:  # As in `str | Iterator[str]`.
        returns = wholes[0]
    kind, schema = kind_of(returns), {}
    if adapter := result_adapter(returns):
        found = adapter.json_schema(mode="serialization", schema_generator=_WithFiles)
        schema = _followed(found["items"], found.get("$defs", {})) | _only(found, "$defs")
    if kind is Kind.TEXT:
        whole = {"text/plain": schema}
    elif kind in _AS_REPLY and not (predict.streams and kind in (Kind.IMAGE, Kind.PATH)):
        whole = {_AS_REPLY[kind]: _BINARY}
    elif returns is Any or "starlette.responses.Response" in class_names(returns):
        whole = {"*/*": {}}
    else:
        whole = {results.JSON_LINES if predict.streams else results.JSON: schema}
    if predict.streams or may_stream:
        return whole | {results.EVENTS: {"type": "string"}}
    return whole | ({results.NPY: _BINARY} if kind is Kind.ARRAY else {})


def _only(schema: Json, *keys: str) -> Json:
    return {key: schema[key] for key in keys if key in schema}


def _example_for(schema: Json, definitions: Json, inputs: Inputs) -> Json:
    """An `example` is worth sending. A `template` only shows the shape, since some part is a wild guess."""
    maker = _Example(definitions)
    value = maker.make(schema, 0)
    try:
        inputs.item(inputs.gather([], {}, value))
    except Exception:  # The handler's own validators run here too.
        maker.guessed = True
    return {"template": value} if maker.guessed else {"example": value, "example_is_made_up": True}


def _followed(schema: Json, definitions: Json) -> Json:
    target: Json = definitions.get(schema.get("$ref", "").rpartition("/")[2], {})
    return target | {key: value for key, value in schema.items() if key != "$ref"}


class _Example:
    """Makes a value that fits a schema."""

    def __init__(self, definitions: Json) -> None:
        self.guessed = False
        self._definitions = definitions

    def make(self, schema: Json, depth: int) -> Any:
        schema = _followed(schema, self._definitions)
        if given := schema.get("examples") or schema.get("enum"):
            return given[0]
        for key in ("example", "const", "default"):
            if schema.get(key) is not None:
                return schema[key]
        if depth > MAX_EXAMPLE_DEPTH:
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
        return [item] * (count if count * len(str(item)) <= MAX_EXAMPLE_CHARS else 1)

    def _text(self, schema: Json) -> str:
        if schema.get("contentMediaType") == "image/*":
            return IMAGE
        if "contentEncoding" in schema or schema.get("format") == "binary":
            self.guessed = True
            return "aGVsbG8="
        text = "hello".ljust(min(schema.get("minLength", 0), MAX_EXAMPLE_CHARS), "o")
        return _BY_FORMAT.get(schema.get("format", ""), text[: schema.get("maxLength")])


def _number(schema: Json) -> float:
    low = schema.get("minimum", schema.get("exclusiveMinimum"))
    high = schema.get("maximum", schema.get("exclusiveMaximum"))
    if low is not None and high is not None:
        value = (low + high) / 2
    else:
        value = max(low + 1, 1) if low is not None else min(high - 1, 1) if high is not None else 1
    return int(value) if schema["type"] == "integer" else float(value)
