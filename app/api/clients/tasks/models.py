"""Find the model that a request names, or the only one for its task."""

import contextlib
from typing import get_args

from starlette.requests import Request

from app.http.routing import server_of
from app.registry.model import Model
from app.registry.registry import Registry
from app.sources.hub.describe import PREFIX
from workers import hub
from workers.errors import BadRequest, ModelNotFound, ServingError
from workers.hub.options import TaskName

_KINDS = {
    "embeddings": "an embedding model",
    "reranking": "a reranking model",
    "text-generation": "a generation model",
    "automatic-speech-recognition": "a speech model",
}


def task_of(model: Model) -> str | None:
    """The task that its settings or its handler declare."""
    task = (model.pool.description and model.pool.description.task) or model.spec.task
    return task if task in get_args(TaskName) else None


def is_built_in(model: Model) -> bool:
    return model.spec.handler in hub.HANDLERS


def truncation_by_default(model: Model) -> dict[str, bool]:
    """The parameter for a protocol whose own default is to cut a long text. A model's setting comes first."""
    if not is_built_in(model):
        return {}
    return {"truncate": model.spec.yaml_config.get("hub", {}).get("truncate") is not False}


def hub_name(model: Model) -> str | None:
    return model.url.removeprefix(PREFIX).partition("@")[0] if model.url.startswith(PREFIX) else None


async def find(request: Request, name: str | None, *tasks: str) -> Model:
    """A model for one of the tasks, or for any. If none is named, the earlier tasks are tried first."""
    if name is None:
        return await _only(server_of(request).registry, tasks)
    model = await _named(request, name, tasks)
    await _learn_task(model)
    task = task_of(model)
    if task is None or (tasks and task not in tasks):
        kind = _KINDS[tasks[0]] if tasks else "served on this route"
        why = f"its task is {task}" if task else "it declares no task; see the model option `task`"
        raise BadRequest(f"Model {model.name} is not {kind}: {why}")
    return model


async def _named(request: Request, name: str, tasks: tuple[str, ...]) -> Model:
    """By its name here, or by its name on the hub."""
    server = server_of(request)
    with contextlib.suppress(ModelNotFound):
        return await server.predictions.find(name)
    models = [model for model in server.registry.models() if task_of(model) in (tasks or get_args(TaskName))]
    for model in sorted(models, key=server.registry.is_default, reverse=True):
        if hub_name(model) == name.removeprefix(PREFIX):
            return model
    raise ModelNotFound(f"There is no model {name!r:.200}. {_plural(tasks)} here: {_names(models)}")


async def _only(registry: Registry, tasks: tuple[str, ...]) -> Model:
    await registry.wait_started()
    defaults = [model for model in registry.models() if registry.is_default(model)]
    if not any(task_of(model) in tasks for model in defaults):
        for model in defaults:
            with contextlib.suppress(ServingError):
                await _learn_task(model)
    for task in tasks:
        models = [model for model in defaults if task_of(model) == task]
        if len(models) > 1:
            raise BadRequest(f"model: name one of {_names(models)}, in the body or as ?model=")
        if models:
            return models[0]
    raise ModelNotFound(f"{_plural(tasks)} here: none")


async def _learn_task(model: Model) -> None:
    """A task that is declared in a handler's code is known only once that has loaded."""
    if task_of(model) is None:
        await model.pool.described()


def _plural(tasks: tuple[str, ...]) -> str:
    return f"{_KINDS[tasks[0]].partition(' ')[2].capitalize()}s" if tasks else "Models with a task"


def _names(models: list[Model]) -> str:
    return ", ".join(sorted({model.name for model in models})) or "none"
