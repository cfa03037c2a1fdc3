"""Import a model's handler, and load it as the entry that suits its form."""

import importlib.util
import inspect
from pathlib import Path
from typing import Any, get_args

from relight.tasks import TASK_ATTRIBUTE, TaskName
from ts.context import Context
from workers.description import Description
from workers.handling import discovery
from workers.handling.discovery import handler_module
from workers.handling.engine.entry import EngineEntry
from workers.handling.entry import Diagnose, Entry, EntryPointError, Found
from workers.handling.native.entry import NativeEntry
from workers.handling.torchserve.entry import TorchServeEntry
from workers.spec import ModelSpec

_TASKS = get_args(TaskName)


def load_entry(spec: ModelSpec, context: Context, diagnose: Diagnose) -> Entry:
    if spec.command:
        return EngineEntry(spec, spec.command)
    if importlib.util.find_spec(name := handler_module(spec)) is None:
        raise EntryPointError(f"the handler {spec.handler!r} is not in the archive, and is not a built-in")
    module = importlib.import_module(name)
    file, wanted = Path(module.__file__ or module.__name__).name, spec.handler.partition(":")[2]
    target = discovery.find_target(module, file, wanted)
    is_torchserves = discovery.is_torchserves(module, target, wanted)
    kind = "class" if inspect.isclass(target) else "function" if is_torchserves else "plain function"
    known = Description(
        entry=f"{kind} {getattr(target, '__name__', 'handle')} in {file}", task=_task_of(spec, target)
    )
    entry = TorchServeEntry if is_torchserves else NativeEntry
    return entry(spec, Found(module, target, known), context, diagnose)


def _task_of(spec: ModelSpec, target: Any) -> str | None:
    """The setting comes before the decorator. An archive may also have a `task` key of its own."""
    holders = getattr(target, "predict", None), target
    declared = next(filter(None, (getattr(each, TASK_ATTRIBUTE, None) for each in holders)), None)
    if isinstance(declared, str) and declared not in _TASKS:
        raise EntryPointError(f"relight.task takes one of {', '.join(_TASKS)}, not {declared!r}")
    return next((task for task in (spec.task, declared) if task in _TASKS), None)
