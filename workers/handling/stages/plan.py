"""Whether a loaded handler is staged, and how."""

import inspect
import math
from typing import Any, NamedTuple

from workers import host
from workers.optimize.optimizer import is_ours
from workers.spec import ModelSpec

MAX_AUTOMATIC_HELPERS = 16
SPARE_CORES = 2  # For the thread that runs the model, and for the server.
MIN_DEPTH = 4  # One batch in each stage, and one ready for the model.


class Plan(NamedTuple):
    helpers: int
    method: str  # The handler's method that the helpers run.
    by_row: bool  # It returns one item for each row, so helpers may share a batch.
    encodes_apart: bool  # Not for a user's results, which the next batch may overwrite.
    depth: int  # How many batches the worker takes at once.


class Unfit(Exception):
    """Says why this handler cannot have helpers."""


def make_plan(spec: ModelSpec, handler: Any, device: str, threads: int) -> Plan | None:
    """None if no helpers are wanted. Raises Unfit if they are, but cannot be had."""
    preprocess = getattr(handler, "preprocess", None)
    by_row = is_ours(getattr(handler, "prepare_rows", None)) and (preprocess is None or is_ours(preprocess))
    helpers = spec.preprocess_workers
    if helpers is None:
        worthwhile = by_row or (is_ours(preprocess) and not preprocess.__module__.endswith("base_handler"))
        if not (device.startswith("cuda") and is_ours(type(handler)) and worthwhile) or _keeps_step(spec):
            return None
        cores = host.cpu_quota() if spec.torch_threads else threads  # By default, the worker's share.
        helpers = min(max(cores - SPARE_CORES, int(cores > 1)), MAX_AUTOMATIC_HELPERS)
    if not helpers:
        return None
    if device == "mps":
        raise Unfit("helpers are forked, and macOS cannot fork a process that has started Metal")
    if spec.async_handler or inspect.iscoroutinefunction(getattr(handler, "handle", None)):
        raise Unfit("the handler is async")
    if setting := _keeps_step(spec):
        raise Unfit(f"with {setting}, one batch must end before the next begins")
    if not (by_row or (callable(preprocess) and hasattr(handler, "__dict__") and hasattr(handler, "handle"))):
        raise Unfit("the handler is not a class with a preprocess method")
    if "handle" in vars(handler):
        raise Unfit("the handler replaces its own handle, as micro-batching does")
    encodes_apart = is_ours(handler.handle) and is_ours(getattr(handler, "postprocess", handler.handle))
    batches_in_helpers = math.ceil(helpers / spec.batch_size) if by_row else helpers
    method = "prepare_rows" if by_row else "preprocess"
    return Plan(helpers, method, by_row, encodes_apart, max(batches_in_helpers + 2, MIN_DEPTH))


def _keeps_step(spec: ModelSpec) -> str:
    return "sequenceBatching" if spec.sequence_batching else "torchrun ranks" if spec.ranks else ""
