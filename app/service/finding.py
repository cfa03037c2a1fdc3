"""Find the model that a task's client means: by its name, an adapter's or the hub's, or as the only one."""

import contextlib
from typing import NamedTuple, get_args

from app.registry.model import Model
from app.registry.registry import Registry
from app.service.predictions import Predictions, described
from app.service.tasks import BadParameter, TaskModel
from app.sources.hub.describe import PREFIX
from relight.tasks import TaskName
from workers.errors import BadRequest, ModelNotFound, ServingError
from workers.handling.engine import TASK_ROUTES
from workers.messages import Request
from workers.pools.pool import Status

ALL_TASKS: tuple[str, ...] = get_args(TaskName)
MAX_WOKEN = 8  # The most sleeping models that one request may wake to learn their tasks.

_KINDS = {
    "embeddings": "an embedding model",
    "reranking": "a reranking model",
    "text-generation": "a generation model",
    "text-classification": "a text classification model",
    "automatic-speech-recognition": "a speech model",
}


class Found(NamedTuple):
    model: Model
    name: str  # As the client knows it.
    version: str | None  # Set only if no split applies.


async def find_named(predictions: Predictions, name: str | None, tasks: tuple[str, ...]) -> Found:
    """The model of that name, whatever its task. It is not woken."""
    served, version = await resolve_name(predictions, name, tasks)
    return Found(await predictions.find(served, version), name or served, version)


async def as_task_model(
    predictions: Predictions, caller: Request, found: Found, tasks: tuple[str, ...]
) -> TaskModel:
    """The model is woken if it has never loaded. With no `tasks`, any task will do."""
    model, wanted, task = found.model, tasks or ALL_TASKS, task_of(found.model)
    if model.spec.command:
        raise BadRequest(
            f"Model {model.name} is an engine with OpenAI's API, and /{caller.path:.200} is not passed on to "
            f"it; use /{TASK_ROUTES[task or '']}"
        )
    if task is None or task in wanted:  # One that is known to be wrong is left asleep.
        description = await described(model.pool)
        if (task := task_of(model)) and task in wanted:
            return TaskModel(model, found.name, task, description, predictions, caller, found.version)
    kind = _KINDS[tasks[0]] if len(tasks) == 1 else "one that takes this request"
    why = f"its task is {task}" if task else "it declares no task; see the model option `task`"
    raise BadRequest(f"Model {model.name} is not {kind}: {why}")


async def resolve_name(
    predictions: Predictions, name: str | None, tasks: tuple[str, ...] = ()
) -> tuple[str, str | None]:
    """The name and version for `Predictions.find`, given any name that a client may use, or none."""
    registry = predictions.registry
    if name is None:
        return await _only_name(registry, tasks), None
    with contextlib.suppress(ModelNotFound):
        return (await predictions.look_up(name)).name, None
    if base := adapters_in(registry).get(name):
        is_in_all = all(name in each.spec.adapters for each in registry.listed_versions(base.name))
        return base.name, None if is_in_all else base.version
    wanted = tasks or ALL_TASKS
    same = [model for model in registry.models() if hub_name(model) == name.removeprefix(PREFIX)]
    if same:
        model = max(same, key=lambda model: (task_of(model) in wanted, _takes_traffic(registry, model)))
        # If that version takes none of its name's traffic, those that do may be other models altogether.
        return model.name, None if _takes_traffic(registry, model) else model.version
    fitting = [model for model in registry.models() if task_of(model) in wanted]
    others = _listed({each for model in fitting for each in (model.name, *model.spec.adapters)})
    raise ModelNotFound(f"There is no model {name!r:.200}. {_plural(tasks)} here: {others}")


def adapters_in(registry: Registry) -> dict[str, Model]:
    """Each adapter that a model lists, with a version that has it. One that takes traffic is preferred."""
    models = sorted(registry.models(), key=lambda model: _takes_traffic(registry, model))
    return {name: model for model in models for name in model.spec.adapters}


def task_of(model: Model) -> str | None:
    """The task that its settings or its handler declare, as far as is known without waking it."""
    description = model.pool.description
    task = (description and description.task) or model.spec.task
    return task if task in ALL_TASKS else None


def hub_name(model: Model) -> str | None:
    return model.url.removeprefix(PREFIX).partition("@")[0] if model.url.startswith(PREFIX) else None


async def _only_name(registry: Registry, tasks: tuple[str, ...]) -> str:
    """That of the one model that has any of the tasks."""
    await registry.wait_started()
    wanted = tasks or ALL_TASKS
    models = [model for model in registry.models() if _takes_traffic(registry, model)]
    if not any(task_of(model) in wanted for model in models):  # A handler's code may declare its task.
        unknown = [model for model in models if not (task_of(model) or model.pool.description)]
        if (asleep := sum(model.pool.status is Status.SLEEPING for model in unknown)) > MAX_WOKEN:
            raise BadParameter(
                "model", f"name one, since {asleep} models are asleep and their tasks are not known"
            )
        for model in unknown:
            with contextlib.suppress(ServingError):
                await described(model.pool)
    names = {model.name for model in models if task_of(model) in wanted}
    if len(names) > 1:
        raise BadParameter("model", f"name one of {_listed(names)}, in the body or as ?model=")
    if not names:
        raise ModelNotFound(f"{_plural(tasks)} here: none")
    return names.pop()


def _takes_traffic(registry: Registry, model: Model) -> bool:
    split = registry.traffic.get(model.name)
    return registry.is_default(model) or bool(split and split.weights.get(model.version))


def _plural(tasks: tuple[str, ...]) -> str:
    if len(tasks) == 1:
        return f"{_KINDS[tasks[0]].partition(' ')[2].capitalize()}s"
    return "Models that take this request" if tasks else "Models with a task"


def _listed(names: set[str]) -> str:
    return ", ".join(sorted(names)) or "none"
