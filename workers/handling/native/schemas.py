"""What a typed handler takes and gives, as JSON Schema by media type, with an example of a request."""

import contextlib
from typing import Any

import orjson
import pydantic
from pydantic.json_schema import GenerateJsonSchema

from workers.handling.native import results
from workers.handling.native.annotations import (
    FILES,
    SCALARS,
    Kind,
    class_names,
    item_of,
    kind_of,
    kind_of_class,
)
from workers.handling.native.examples import Json, example_for, followed
from workers.handling.native.forms import Form
from workers.handling.native.inputs import Inputs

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


def describe(form: Form, inputs: Inputs, *, tried: bool = True) -> Json:
    """The part of a load's `about` that the signature tells, as plain JSON.

    "input" and "output" have a schema for each media type, and "query" one for each name that can go with a
    bare body. Only if `tried` is the example validated, which may import torch.
    """
    whole = inputs.adapter.json_schema(schema_generator=_WithFiles)
    definitions = whole.get("$defs", {})
    document = whole
    if inputs.is_one_record:
        document = followed(whole["properties"][inputs.first], definitions) | _only(whole, "$defs")
    about: Json = {"input": {results.JSON: document} if inputs.types else {}, "output": _output(form)}
    properties, required = document.get("properties", {}), document.get("required", [])
    files = {name: inputs.named[name] for name in properties if _holds_files(inputs.named.get(name))}
    if files:
        parts = {name: _part(annotation, properties[name]) for name, annotation in files.items()}
        about["input"] = {"multipart/form-data": document | {"properties": properties | parts}} | about[
            "input"
        ]
    kind = kind_of(inputs.types.get(inputs.first))
    others = {name: schema for name, schema in properties.items() if name != inputs.first}
    scalars = {name: schema for name, schema in others.items() if kind_of(inputs.named.get(name)) in SCALARS}
    if kind in (*_AS_BODY, Kind.TEXT) and (others.keys() & set(required)) <= scalars.keys():
        about["input"] |= (
            {_AS_BODY[kind]: _BINARY} if kind in _AS_BODY else {"text/plain": {"type": "string"}}
        )
        about["query"] = {name: followed(schema, definitions) for name, schema in scalars.items()}
    about |= example_for(document, definitions, inputs if tried else None) | {"doc": form.doc}
    return dict(orjson.loads(results.to_json(about)))


def _holds_files(annotation: Any) -> bool:
    return kind_of(item_of(annotation) if kind_of(annotation) is Kind.LIST else annotation) in FILES


def _part(annotation: Any, schema: Json) -> Json:
    """A file's schema in a form."""
    is_list = kind_of(annotation) is Kind.LIST
    media_type = _AS_BODY[kind_of(item_of(annotation) if is_list else annotation)]
    file = _BINARY | {"contentMediaType": media_type}
    return _only(schema, "title", "description") | ({"type": "array", "items": file} if is_list else file)


def _output(form: Form) -> Json:
    kind, schema = kind_of(form.returns), {}
    # A result is sent whether or not pydantic knows it.
    with contextlib.suppress(pydantic.PydanticUserError):
        config = pydantic.ConfigDict(arbitrary_types_allowed=True)
        # In a list, since pydantic refuses a configuration for a model, which has its own.
        adapter = pydantic.TypeAdapter(list[form.returns], config=config)  # type: ignore[name-defined]
        found = adapter.json_schema(mode="serialization", schema_generator=_WithFiles)
        schema = followed(found["items"], found.get("$defs", {})) | _only(found, "$defs")
    if kind is Kind.TEXT:
        whole = {"text/plain": schema}
    elif kind in _AS_REPLY and not (form.streams and kind in (Kind.IMAGE, Kind.PATH)):
        whole = {_AS_REPLY[kind]: _BINARY}
    elif form.returns is Any or "starlette.responses.Response" in class_names(form.returns):
        whole = {"*/*": {}}
    else:
        whole = {results.JSON_LINES if form.streams else results.JSON: schema}
    if form.streams:
        return whole | {results.EVENTS: {"type": "string"}}
    return whole | ({results.NPY: _BINARY} if kind is Kind.ARRAY else {})


def _only(schema: Json, *keys: str) -> Json:
    return {key: schema[key] for key in keys if key in schema}
