"""What a typed handler takes and gives, as JSON Schema by media type, with an example of a request."""

import contextlib
from typing import Any, get_origin

import orjson
import pydantic
from pydantic.json_schema import GenerateJsonSchema

from workers.handling.native import results
from workers.handling.native.annotations import (
    FILES,
    SCALARS,
    Kind,
    choices_of,
    class_names,
    item_of,
    kind_of,
    kind_of_class,
)
from workers.handling.native.examples import Json, example_for, followed
from workers.handling.native.inputs import Inputs
from workers.handling.native.signatures import STREAMS, Function

_BINARY = {"type": "string", "format": "binary"}
_IN_JSON: dict[Kind, Json] = {
    Kind.IMAGE: {"type": "string", "contentEncoding": "base64", "contentMediaType": "image/*"},
    Kind.UPLOAD: {"type": "string", "contentEncoding": "base64"},
    Kind.ARRAY: {"type": "array", "items": {}, "description": "Numbers, nested to the array's shape."},
}
_AS_BODY = {Kind.IMAGE: "image/*", Kind.ARRAY: results.NPY, Kind.BYTES: "*/*", Kind.UPLOAD: "*/*"}
_AS_REPLY = {Kind.IMAGE: "image/png", Kind.BYTES: results.BINARY, Kind.UPLOAD: "*/*", Kind.PATH: "*/*"}


class _WithFiles(GenerateJsonSchema):
    def is_instance_schema(self, schema: Any) -> Json:
        return dict(_IN_JSON.get(kind_of_class(schema["cls"]), {}))

    def handle_invalid_for_json_schema(self, schema: Any, error_info: str) -> Json:
        return {}

    def emit_warning(self, kind: Any, detail: str) -> None:
        """A default that is not JSON is left out of the schema, which needs no remark."""


def describe(predict: Function, inputs: Inputs) -> Json:
    """The fields of a `Description` that the annotations tell."""
    document = inputs.adapter.json_schema(schema_generator=_WithFiles)
    definitions = document.get("$defs", {})
    if inputs.is_whole:
        document = followed(document["properties"][inputs.first], definitions) | _only(document, "$defs")
    takes, query = {results.JSON: document} if inputs.types else {}, None
    properties, required = document.get("properties", {}), document.get("required", [])
    if files := {name: inputs.named[name] for name in properties if _holds_files(inputs.named.get(name))}:
        parts = {name: _part(annotation, properties[name]) for name, annotation in files.items()}
        takes = {"multipart/form-data": document | {"properties": properties | parts}} | takes
    others = {name: schema for name, schema in properties.items() if name != inputs.for_body}
    scalars = {name: schema for name, schema in others.items() if kind_of(inputs.named.get(name)) in SCALARS}
    kind = kind_of(inputs.named.get(inputs.for_body))
    if kind in (*_AS_BODY, Kind.TEXT, Kind.TEXTS) and (others.keys() & set(required)) <= scalars.keys():
        takes |= {_AS_BODY[kind]: _BINARY} if kind in _AS_BODY else {"text/plain": {"type": "string"}}
        query = {name: followed(schema, definitions) for name, schema in scalars.items()}
    found = {"input": takes, "query": query, "output": _output(predict), "doc": predict.doc}
    return dict(orjson.loads(results.to_json(found | example_for(document, definitions, inputs))))


def _holds_files(annotation: Any) -> bool:
    return kind_of(item_of(annotation) if kind_of(annotation) is Kind.LIST else annotation) in FILES


def _part(annotation: Any, schema: Json) -> Json:
    """A file's schema in a form."""
    is_list = kind_of(annotation) is Kind.LIST
    media_type = _AS_BODY[kind_of(item_of(annotation) if is_list else annotation)]
    file = _BINARY | {"contentMediaType": media_type}
    return _only(schema, "title", "description") | ({"type": "array", "items": file} if is_list else file)


def _output(predict: Function) -> Json:
    returns, choices = predict.returns, choices_of(predict.returns)
    wholes = [each for each in choices if get_origin(each) not in STREAMS]
    if may_stream := len(choices) > len(wholes) == 1:  # As in `str | Iterator[str]`.
        returns = wholes[0]
    kind, schema = kind_of(returns), {}
    # A result is sent whether or not pydantic knows it.
    with contextlib.suppress(pydantic.PydanticUserError):
        config = pydantic.ConfigDict(arbitrary_types_allowed=True)
        # In a list, since pydantic refuses a configuration for a model, which has its own.
        adapter = pydantic.TypeAdapter(list[returns], config=config)  # type: ignore[valid-type]
        found = adapter.json_schema(mode="serialization", schema_generator=_WithFiles)
        schema = followed(found["items"], found.get("$defs", {})) | _only(found, "$defs")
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
