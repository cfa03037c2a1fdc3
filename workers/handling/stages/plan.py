"""How many helpers a loaded handler gets, and whether it can have them."""

import dis
import inspect
import itertools
from dataclasses import replace
from typing import Any

from ts._optimize.optimizer import is_ours
from workers import host
from workers.description import Description
from workers.handling.modes import choose_mode, conflict
from workers.spec import ModelSpec

MAX_AUTOMATIC_HELPERS = 16
SPARE_CORES = 2  # For the thread that runs the model, and for the server.


def with_helpers(spec: ModelSpec, model: Description, target: Any, device: str, threads: int) -> Description:
    """The description with its helpers. Raises InvalidModel if they were asked for and cannot be had."""
    helpers, mode = spec.preprocess_workers, choose_mode(spec, model)
    method = stage_of(model, target)
    if helpers is None:
        function = getattr(target, method, None)
        worthwhile = is_ours(type(target)) and function and not function.__module__.endswith("base_handler")
        if not (device.startswith("cuda") and worthwhile) or mode.stateful or mode.depth or spec.ranks:
            return model
        cores = host.cpu_quota() if spec.torch_threads else threads  # By default, the worker's share.
        helpers = min(max(cores - SPARE_CORES, int(cores > 1)), MAX_AUTOMATIC_HELPERS)
    elif helpers and (obstacle := _obstacle(model, target, device, repeatable=mode.repeatable)):
        raise conflict(spec, "preprocessWorkers", *obstacle)
    return replace(model, preprocess_workers=helpers or None, splits_batches=method != "preprocess")


def stage_of(model: Description, target: Any) -> str:
    """The name of what helpers run. All but `preprocess` are known to treat each request apart."""
    if model.native:
        return "prepare"
    by_row = is_ours(getattr(target, "prepare_rows", None)) and is_ours(getattr(target, "preprocess", None))
    return "prepare_rows" if by_row else "preprocess"


def _obstacle(model: Description, target: Any, device: str, *, repeatable: bool) -> tuple[str, str] | None:
    if device == "mps":
        return "the device mps", "helpers are forked, and macOS cannot fork a process that has started Metal"
    if model.native:
        return None if model.prepares else ("a handler with no prepare", "that is what the helpers run")
    if not all(hasattr(target, name) for name in ("preprocess", "handle", "__dict__")):
        return "a handler that is not a class with a preprocess method", "that is what the helpers run"
    if "handle" in vars(target):
        return "micro-batching, or anything else that replaces handle", "helpers cannot find preprocess in it"
    if inspect.iscoroutinefunction(target.handle):
        return "an async handler", "helpers work ahead of a model that runs one batch at a time"
    if not (repeatable or is_ours(target.handle) or _only_leads_to_preprocess(target.handle)):
        return "a handle that does something before it calls preprocess", (
            "that would happen in a helper and again in the worker. Call preprocess first, outside any try, "
            "or set `splitFailedBatches: true` if the handler can safely run a request twice"
        )
    return None


def _only_leads_to_preprocess(handle: Any) -> bool:
    """Whether its first call is of `preprocess`, with no branch before it and no `try` around it."""
    if not inspect.ismethod(handle):
        return False
    code = dis.Bytecode(handle)
    before = list(itertools.takewhile(lambda step: "CALL" not in step.opname, code))
    names = [step.argval for step in before if step.opname in ("LOAD_ATTR", "LOAD_METHOD", "LOAD_GLOBAL")]
    tried = any(each.start <= before[-1].offset for each in code.exception_entries)  # type: ignore[attr-defined]
    branches = any(step.opcode in dis.hasjrel for step in before)
    return names[-1:] == ["preprocess"] and not (tried or branches)
