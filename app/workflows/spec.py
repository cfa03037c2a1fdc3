"""A workflow's YAML spec: its models, their options, and the graph."""

import graphlib
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator

from app.config.validate import nearest
from app.registry.limits import MAX_NUMBER, MAX_WORKERS, NAME
from workers.errors import BadRequest

MAX_NODES = 64
MAX_RETRIES = 100


class InvalidWorkflow(BadRequest):
    wire_type = "InvalidWorkflowException"


class Options(BaseModel):
    """The keys that may stand under `models`, or under one model. None leaves it to model-config.yaml."""

    model_config = ConfigDict(
        frozen=True, allow_inf_nan=False, alias_generator=lambda name: name.replace("_", "-")
    )

    min_workers: int = Field(1, ge=0, le=MAX_WORKERS)
    max_workers: int = Field(1, ge=1, le=MAX_WORKERS)
    batch_size: int | None = Field(None, ge=1, le=MAX_NUMBER)
    max_batch_delay: int | None = Field(None, ge=0, le=MAX_NUMBER)
    timeout_ms: int = Field(10_000, ge=1, le=MAX_NUMBER)
    retry_attempts: int = Field(0, ge=0, le=MAX_RETRIES)  # A node may have side effects.

    @field_validator("*", mode="before")
    @classmethod
    def _not_a_switch(cls, value: object) -> object:
        return str(value).lower() if isinstance(value, bool) else value  # Or `no` would pass for 0.

    def overridden(self, values: dict[str, Any], where: str) -> Self:
        given = {key: value for key, value in values.items() if value is not None}
        try:
            return self.model_validate(self.model_dump(by_alias=True, exclude_unset=True) | given)
        except ValidationError as error:
            found = error.errors()[0]
            raise InvalidWorkflow(
                f"{where}.{found['loc'][0]} is {found['input']!r:.80}: {found['msg']}"
            ) from None


OPTION_KEYS = [field.alias or name for name, field in Options.model_fields.items()]


@dataclass(frozen=True)
class Node:
    name: str
    url: str | None  # None for a function of the handler module.
    options: Options
    parents: tuple[str, ...]
    children: tuple[str, ...]


@dataclass(frozen=True)
class Spec:
    nodes: dict[str, Node]  # Parents before their children, so the start is the first.
    defaults: Options
    warnings: list[str]

    @property
    def start(self) -> Node:
        return next(iter(self.nodes.values()))

    @property
    def leaves(self) -> list[str]:
        return [node.name for node in self.nodes.values() if not node.children]


def parse_spec(document: dict[str, Any], *, like_torchserve: bool = False) -> Spec:
    """Raises InvalidWorkflow, also for a misspelt key unless that is to be skipped as TorchServe does."""
    warnings = _unknown_keys(document, ["models", "dag"], "the spec", strict=not like_torchserve)
    try:
        children = _read_dag(document.get("dag"))
        models, defaults = _read_models(document.get("models"), warnings, strict=not like_torchserve)
    except InvalidWorkflow as error:
        raise InvalidWorkflow("; ".join([error.message, *warnings])) from None
    parents = {name: tuple(each for each in children if name in children[each]) for name in children}
    nodes = {}
    for name in _in_order(parents):
        url, options = models.get(name, (None, defaults))
        nodes[name] = Node(name, url, options, parents[name], children[name])
    warnings += [
        f"the model {name} is not in the dag, and is not loaded" for name in models if name not in nodes
    ]
    return Spec(nodes, defaults, warnings)


def _read_dag(dag: object) -> dict[str, tuple[str, ...]]:
    """Every node's children, leaves included."""
    if not isinstance(dag, dict) or not dag:
        raise InvalidWorkflow("it needs a dag, with lines such as `prepare: [classify]` under it")
    children: dict[str, tuple[str, ...]] = {}
    for parent, listed in dag.items():
        names = listed if isinstance(listed, list) else [] if listed is None else [listed]
        children[_name(parent)] = unique = tuple(dict.fromkeys(map(_name, names)))
        children |= {name: () for name in unique if name not in children}
        if len(children) > MAX_NODES:
            raise InvalidWorkflow(f"the dag has more than {MAX_NODES} nodes")
    return children


def _read_models(
    section: object, warnings: list[str], *, strict: bool
) -> tuple[dict[str, tuple[str, Options]], Options]:
    if not isinstance(section, dict | None):
        raise InvalidWorkflow("models must hold keys and values, such as `classify: {url: classify.mar}`")
    models: dict[str, tuple[str, Options]] = {}
    defaults = Options()
    for key, value in (section or {}).items():
        if key in OPTION_KEYS:
            # As in TorchServe, where a spec may rely on it to keep one model from batching.
            defaults = defaults.overridden({key: value}, "models")
            warnings += [
                f"models.{key} does not apply to {name}, which is listed above it"
                for name, (_, options) in models.items()
                if key not in options.model_dump(by_alias=True, exclude_unset=True)
            ]
        elif not isinstance(value, dict):
            hint = _suggestion(key, OPTION_KEYS) or " A model needs `url: ARCHIVE` indented under it"
            raise InvalidWorkflow(f"models.{key!s:.80} is neither an option nor a model.{hint}")
        else:
            where = f"models.{_name(key)}"
            warnings += _unknown_keys(value, ["url", *OPTION_KEYS], where, strict=strict)
            if not (isinstance(url := value.get("url"), str) and url.strip()):
                raise InvalidWorkflow(f"{where} needs a url")
            models[_name(key)] = url.strip(), defaults.overridden(value, where)
    return models, defaults


def _in_order(parents: dict[str, tuple[str, ...]]) -> list[str]:
    try:
        order = list(graphlib.TopologicalSorter(parents).static_order())
    except graphlib.CycleError as error:
        raise InvalidWorkflow(f"the dag has a cycle: {' -> '.join(error.args[1])}") from None
    if len(starts := [name for name in order if not parents[name]]) > 1:
        raise InvalidWorkflow(f"the dag must start at one node, but nothing leads to {' or '.join(starts)}")
    return order


def _name(value: object) -> str:
    if type(value) is int:
        return str(value)
    if isinstance(value, str) and NAME.fullmatch(value.strip()):
        return value.strip()
    hint = "put it in quotes" if isinstance(value, bool | float) else "use letters, digits, '_', '.' and '-'"
    raise InvalidWorkflow(f"{value!r:.80} cannot be a node's name; {hint}")


def _unknown_keys(section: dict[str, Any], known: list[str], where: str, *, strict: bool) -> list[str]:
    """A warning for each. A key that is like none of ours, such as a description, does no harm."""
    warnings = []
    for key in section:
        if key not in known:
            if (hint := _suggestion(key, known)) and strict:
                raise InvalidWorkflow(f"{key!r:.80} in {where} is not a setting.{hint}")
            warnings.append(f"{key!r:.80} in {where} has no effect.{hint}")
    return warnings


def _suggestion(key: object, known: Iterable[str]) -> str:
    return f" Did you mean {meant}?" if (meant := nearest(key, known, cutoff=0.75)) else ""
