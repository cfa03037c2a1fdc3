"""Each model's own operation, from what its load reported or else from its files. No model is loaded."""

import re
import weakref
from typing import Any
from urllib.parse import quote

import anyio.to_thread

from app.api.openapi.details import ERROR, Json
from app.registry.model import Model
from workers import hub
from workers.pools.pool import Pool
from workers.spec import ModelSpec

_JSON = "application/json"
_INVALID = {"description": "An input is missing or invalid, and the message names it.", **ERROR}

_read_from_files: weakref.WeakKeyDictionary[Pool, Json] = weakref.WeakKeyDictionary()


async def about_of(pool: Pool) -> Json:
    """What the model takes and gives, as `workers/handling/native/schemas.py` words it, if that is known."""
    if pool.spec.envelope:  # The body is then the envelope's.
        return {}
    if pool.about:
        return pool.about
    if not (pool.builder.opened or pool.spec.model_dir.exists()):  # It is lazy, and still packed.
        return {}
    if pool not in _read_from_files:
        _read_from_files[pool] = await anyio.to_thread.run_sync(_from_files, pool.spec)
    return _read_from_files[pool]


def _from_files(spec: ModelSpec) -> Json:
    from app.api.openapi.outline import outline_of
    from workers.hub.schemas import about

    return about(spec.yaml_config["hub"]["task"]) if spec.handler in hub.HANDLERS else outline_of(spec)


def path_of(model: Model, is_default: bool) -> str:
    return f"/predictions/{model.name}" + ("" if is_default else f"/{quote(model.version, safe='')}")


def operation_for(path: str, about: Json, generic: Json, schemas: Json) -> Json:
    """`generic` describes any prediction. The definitions that the model needs are added to `schemas`."""
    prefix = re.sub(r"[^\w.-]", "_", path.removeprefix("/predictions/"), flags=re.ASCII)
    takes, gives = (
        {kind: {"schema": _hoisted(each, f"{prefix}.{side}.", schemas)} for kind, each in about[side].items()}
        for side in ("input", "output")
    )
    if _JSON in takes and (shown := next((key for key in ("example", "template") if key in about), None)):
        takes[_JSON]["example"] = about[shown]
    query = [
        {"name": name, "in": "query", "schema": _hoisted(schema, f"{prefix}.input.", schemas)}
        for name, schema in about.get("query", {}).items()
    ]
    summary, _, description = about.get("doc", "").partition("\n\n")
    kind = f"{about['task']} model" if "task" in about else "model"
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
