"""The table of scheduling modes. The handler's side of each is in `workers/handling/kinds.py`."""

from dataclasses import replace

from workers.errors import InvalidModel
from workers.handling.repeats import may_repeat
from workers.outcome import BLOCKED_AFTER_S, MAX_ASYNC_CALLS
from workers.scheduling.continuous import Steps
from workers.scheduling.in_flight import InFlightBatches, Mode
from workers.scheduling.queue import BatchQueue
from workers.scheduling.sequences import SequenceQueue
from workers.spec import ModelSpec


def choose_mode(spec: ModelSpec) -> Mode:
    """Raises InvalidModel for settings that cannot go together."""
    mode = Mode(call_size=spec.batch_size, queue=BatchQueue, in_flight=InFlightBatches)
    if spec.async_handler:
        mode = replace(mode, call_size=1, depth=spec.batch_size, grace_s=BLOCKED_AFTER_S)
        if not spec.async_batching:  # TorchServe's form, to which batchSize means nothing.
            mode = replace(mode, depth=MAX_ASYNC_CALLS, no_envelopes="asyncCommunication")
    elif spec.continuous_batching:
        mode = replace(mode, in_flight=Steps, stateful=True, no_envelopes="continuousBatching")
    if spec.sequence_batching:
        mode = replace(mode, queue=SequenceQueue, stateful=True)
    mode = replace(mode, repeatable=may_repeat(spec) and not mode.stateful)

    torchrun = spec.yaml_config.get("torchrun")
    nodes = str(torchrun.get("nnodes") or 1) if isinstance(torchrun, dict) else "1"
    if spec.ranks and nodes not in ("1", "1:1"):
        raise InvalidModel(f"Model {spec.label} has nnodes: {nodes}, but a worker's ranks share one machine")
    if spec.ranks and mode.depth:
        raise InvalidModel(f"Model {spec.label} is async, so its ranks could not keep in step; use custom")
    if spec.envelope and mode.no_envelopes:
        raise InvalidModel(f"Model {spec.label} has {mode.no_envelopes}, so it cannot have an envelope")
    return mode
