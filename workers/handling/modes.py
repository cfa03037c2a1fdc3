"""How a model is called, and which of its features cannot go together."""

import math
import re
import sys
from dataclasses import dataclass, replace
from typing import Literal

from workers.description import Description
from workers.errors import InvalidModel
from workers.handling.repeats import may_repeat
from workers.spec import Command, ModelSpec

MAX_ASYNC_CALLS = 256  # In one worker. More wait in the queue.
# An async handler's event loop ends an overdue call by itself. If it has not this much later, it is blocked.
BLOCKED_AFTER_S = 0.3
HELPERS_GRACE_S = 1.0  # To find where a helper is stuck and say so, before the server ends the whole worker.
MIN_STAGED_DEPTH = 4  # One batch in each stage, and one ready for the model.
LLAMA_SLOTS = 4  # How many requests llama-server runs at once, unless it is told otherwise.

_SLOTS_FLAG = re.compile(r" (?:--parallel|-np|--max[-_]num[-_]seqs|LLAMA_ARG_N_PARALLEL)[ =]([1-9]\d*)\b")
_NOT_LOADED = Description(entry="")


@dataclass(frozen=True, kw_only=True)
class Mode:
    executor: Literal["inline", "overlapping", "staged", "stepped"] = "inline"
    call_size: int  # The most requests in one call of the handler.
    depth: int = 0  # The most batches in flight, taken through `serve`. With 0 it takes one through `run`.
    low_slots: int = 1  # The most low-priority batches in flight, or such requests in one step.
    grace_s: float = 0  # Added to a deadline that the handler's side keeps too.
    in_order: bool = False  # Batches reach the model one by one, so only the oldest is on the clock.
    stateful: bool = False  # Each call builds on the last.
    repeatable: bool = False  # Whether a request that the handler has seen may run again.


def choose_mode(spec: ModelSpec, description: Description | None = None) -> Mode:
    """Raises InvalidModel. Without a description it refuses only what the settings alone rule out."""
    model = description or _NOT_LOADED
    size = spec.batch_size if model.batches else 1
    stateful = spec.continuous_batching or spec.sequence_batching
    mode = Mode(call_size=size, stateful=stateful, repeatable=not stateful and may_repeat(spec))
    if spec.async_handler or model.is_async:
        if spec.async_batching or not model.native:  # TorchServe's form gets one request a call.
            size = 1
        depth = spec.batch_size if spec.async_batching else max(MAX_ASYNC_CALLS // size, 1)
        mode = replace(mode, executor="overlapping", call_size=size, depth=depth, grace_s=BLOCKED_AFTER_S)
        mode = replace(mode, low_slots=_low_share(min(depth, _engine_slots(spec.command))))
    elif spec.continuous_batching:
        mode = replace(mode, executor="stepped", low_slots=_low_share(size))
    elif helpers := model.preprocess_workers:
        in_helpers = math.ceil(helpers / size) if model.splits_batches else helpers
        depth = max(in_helpers + 2, MIN_STAGED_DEPTH)
        mode = replace(mode, executor="staged", depth=depth, grace_s=HELPERS_GRACE_S, in_order=True)
    _refuse_conflicts(spec, model, mode)
    return mode


def _low_share(slots: int) -> int:
    """A quarter is kept for online requests, which would otherwise wait for a whole generation to end."""
    return max(slots * 3 // 4, 1)


def _engine_slots(command: Command | None) -> int:
    """What an engine is given beyond this waits in its own queue, which knows no priority."""
    if command is None:
        return sys.maxsize
    variables = (f"{name}={value}" for name, value in command.variables.items())
    if given := _SLOTS_FLAG.findall(" ".join(["", *variables, *command.arguments])):
        return int(given[-1])
    return LLAMA_SLOTS if command.program == "llama-server" else sys.maxsize


def conflict(spec: ModelSpec, one: str, other: str, why: str) -> InvalidModel:
    return InvalidModel(f"Model {spec.label} has {one}, which cannot go with {other}: {why}")


def _refuse_conflicts(spec: ModelSpec, model: Description, mode: Mode) -> None:
    # Each is the feature's name if the model has it, and otherwise empty.
    overlap = "an async handler" if mode.executor == "overlapping" else ""
    overlap += " (asyncCommunication)" if spec.async_handler else ""
    engine = "an engine's command" if spec.command else ""
    steps = "continuousBatching" if spec.continuous_batching else ""
    sequences = "sequenceBatching" if spec.sequence_batching else ""
    ranks = f"ranks (parallelType: {spec.parallel_type})" if spec.ranks else ""
    helpers = "preprocessWorkers" if spec.preprocess_workers else ""
    envelope = f"the envelope {spec.envelope}" if spec.envelope else ""
    unbatched = "asyncCommunication" if spec.async_handler and not spec.async_batching else ""
    native = "a native handler" if model.native else ""
    torchrun = spec.yaml_config.get("torchrun")
    nodes = str(torchrun.get("nnodes") or 1) if isinstance(torchrun, dict) else "1"
    machines = "" if nodes in ("1", "1:1") else f"nnodes: {nodes}"
    lone_batching = "asyncBatching" if spec.async_batching and not spec.async_handler else ""

    for one, other, why in (
        (engine, ranks, "the engine starts its own processes; use parallelType: custom"),
        (engine, steps or helpers, "the engine prepares and batches the requests itself"),
        (engine, envelope, "the engine is given each body as it came"),
        (ranks, machines, "a worker's ranks share one machine"),
        (ranks, overlap, "the ranks could not keep in step; use parallelType: custom"),
        (steps, overlap, "steps run one after another, and async calls overlap"),
        (steps, native, "only TorchServe's form can set context.stopping_criteria; yield the pieces instead"),
        (envelope, steps or unbatched, "the handler is given each body as it came"),
        (helpers, overlap, "helpers work ahead of a model that runs one batch at a time"),
        (helpers, steps or sequences or ranks, "each batch must end before the next is prepared"),
        (lone_batching, "asyncCommunication: false", "it limits the calls that the other setting overlaps"),
    ):
        if one and other:
            raise conflict(spec, one, other, why)
