"""Each model's own operation, from its description. No model is loaded for it."""

import re
from typing import Any
from urllib.parse import quote

from app.api.openapi.details import ERROR
from app.registry.model import Model
from workers.description import Json

_JSON = "application/json"
_INVALID = {"description": "An input is missing or invalid, and the message names it.", **ERROR}


def path_of(model: Model, is_default: bool) -> str:
    return f"/predictions/{model.name}" + ("" if is_default else f"/{quote(model.version, safe='')}")


def operation_for(model: Model, path: str, generic: Json, schemas: Json) -> Json:
    """The model's operation, or nothing if its types are not known.

    `generic` describes any prediction. The definitions that the model needs are added to `schemas`.
    """
    known = model.pool.description
    if known is None or known.input is None or model.spec.envelope:  # An envelope has a body of its own.
        return {}
    prefix = re.sub(r"[^\w.-]", "_", path.removeprefix("/predictions/"), flags=re.ASCII)
    takes, gives = (
        {kind: {"schema": _hoisted(each, f"{prefix}.{side}.", schemas)} for kind, each in types.items()}
        for side, types in (("input", known.input), ("output", known.output or {}))
    )
    if _JSON in takes and (shown := known.template if known.example is None else known.example) is not None:
        takes[_JSON]["example"] = shown
    query = [
        {"name": name, "in": "query", "schema": _hoisted(schema, f"{prefix}.input.", schemas)}
        for name, schema in (known.query or {}).items()
    ]
    summary, _, description = (known.doc or "").partition("\n\n")
    kind = f"{known.task} model" if known.task else "model"
    result = {"description": "The result.", "content": gives}
    own = {
        "operationId": f"predict_{prefix}",
        "summary": " ".join(summary.split()) or f"Run this {kind} on one request.",
        "description": description,
        "tags": ["models"],
        "parameters": query,
        "requestBody": takes and {"content": takes},
        "responses": generic["responses"] | {"200": result, "422": _INVALID, "default": ERROR},
    }
    return {name: value for name, value in (generic | own).items() if value}


def _hoisted(schema: Any, prefix: str, schemas: Json) -> Any:
    """In OpenAPI a reference is to the whole document, so definitions move there under names of their own."""
    if isinstance(schema, list):
        return [_hoisted(each, prefix, schemas) for each in schema]
    if isinstance(schema, str) and schema.startswith("#/$defs/"):
        return f"#/components/schemas/{prefix}{schema.removeprefix('#/$defs/')}"
    if not isinstance(schema, dict):
        return schema
    moved = {key: _hoisted(value, prefix, schemas) for key, value in schema.items()}
    if isinstance(moved.get("$defs"), dict):
        schemas.update({prefix + name: each for name, each in moved.pop("$defs").items()})
    return moved
