"""The per-model options that `ModelSpec` declares, in the form that pydantic validates."""

from dataclasses import fields
from typing import Annotated, Any, get_args, get_origin

from pydantic import BaseModel, Field, create_model

from workers.spec import ModelSpec

# The spec's fields, by the names that users know them by.
OPTIONS = {each.metadata["name"] or each.name: each for each in fields(ModelSpec) if "name" in each.metadata}
ELASTIC_OPTIONS = ("lazy", "idle_timeout", "autoscale", "scale_down_after")  # A running model takes them.


def with_options(base: type[BaseModel], *, toml: bool) -> Any:
    """Extend `base` with the options of a `[[models]]` table, or with those that only an archive sets."""
    added: dict[str, Any] = {
        name: (_limited(field.type, field.metadata["limits"]) | None, None)
        for name, field in OPTIONS.items()
        if field.metadata["toml"] == toml
    }
    return create_model("Options", __base__=base, **added)


def _limited(kind: Any, limits: dict[str, Any]) -> Any:
    if get_origin(kind) is tuple:
        return list[_limited(get_args(kind)[0], limits)]  # type: ignore[misc]
    return Annotated[kind, Field(**limits)]
