"""Give an engine on a CPU quicker forms of its model. Each is first compared with the one before."""

import statistics
import time
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from ts._optimize.checks import MIN_SPEED_UP
from ts._optimize.optimizer import COPIES_BASE, Optimizer, Unsafe
from workers.hub.generating import float_noise
from workers.hub.generation.batches import Batches
from workers.hub.generation.engine import Engine
from workers.hub.generation.fused import Fused
from workers.hub.generation.sampling import GREEDY, Prompt
from workers.hub.generation.weights import HalfLinear, Packing, mostly_int8, on_onednn, packed

FUSED, HALF, INT8, ONEDNN = "fused layers", "16-bit weights", "int8", "oneDNN"
MAX_DIVERGENCE = 0.05  # In nats a token.

_EACH_A_COPY = "each of the model's workers would need a copy of its own"
_TRIAL_TEXTS = (
    "The lighthouse keeper opened the door at 6:15 and counted the boats in the bay below.",
    "To sort a list in Python, call sorted(items), which returns a new list and leaves the old one alone.",
    "Water boils at a lower temperature on a mountain, because the pressure of the air is lower there.",
)
# The step that reads a trial's prompt stands for that many clients, and the steps after it for a lone one.
_TRIAL_PROMPT_TOKENS, _TRIAL_NEW_TOKENS = 16, 2

Check = Callable[[torch.Tensor, torch.Tensor], None]  # Given scores and the right ones, it may raise Unsafe.


def tune(engine: Engine | Batches, tokenizer: Any, optimizer: Optimizer, *, shares_weights: bool) -> None:
    """`shares_weights` is whether other workers read the same copy of the model's weights."""
    if isinstance(engine, Batches) or engine.model.dtype != torch.float32:
        why = "generates in whole batches" if isinstance(engine, Batches) else "is not in float32"
        for path in [FUSED, HALF, INT8] if optimizer.level == "fast" else [FUSED, HALF]:
            optimizer.leave_out(path, f"the model {why}")
        return
    length = max(1, min(_TRIAL_PROMPT_TOKENS, engine.max_tokens - _TRIAL_NEW_TOKENS))
    trials = [tokenizer(text, verbose=False)["input_ids"][:length] for text in _TRIAL_TEXTS]
    adopt = partial(_adopt, engine, trials, optimizer)
    same = partial(_check_same, float_noise(engine.model))

    # Fused layers only ever save work, and most of it on longer texts than a trial has time for.
    adopt(FUSED, partial(Fused, engine.model), same, min_gain=0)
    pack = partial(_packed_if_room, engine.model, optimizer)
    if shares_weights:
        optimizer.leave_out(HALF, COPIES_BASE if optimizer.shares_base else _EACH_A_COPY)
    else:
        adopt(HALF, partial(pack, HalfLinear), same, min_gain=MIN_SPEED_UP)
    if optimizer.level == "fast":
        adopt(INT8, partial(pack, mostly_int8), _check_close, min_gain=MIN_SPEED_UP)
    if optimizer.gains.keys().isdisjoint([HALF, INT8]):
        adopt(ONEDNN, partial(on_onednn, engine.model), same, min_gain=MIN_SPEED_UP)


def _adopt(
    engine: Engine,
    trials: list[list[int]],
    optimizer: Optimizer,
    path: str,
    make: Callable[[], Any],
    check: Check,
    *,
    min_gain: float,
) -> None:
    candidate = None
    try:
        gain = _gain(engine, candidate := make(), trials, check)
    except Exception as error:
        if candidate is None and isinstance(error, Unsafe):  # The path is not meant for such a model.
            optimizer.leave_out(path, str(error))
        else:
            optimizer.drop(path, error)
        return
    if gain < min_gain:
        optimizer.leave_out(path, f"a step ran at {gain:.2f} times the speed, and it must reach {min_gain}")
    else:
        engine.model, optimizer.gains[path] = candidate, gain
        optimizer.use(path)


def _packed_if_room(model: Any, optimizer: Optimizer, packing: Packing) -> Any:
    """The weights as they were loaded stay in memory until the load has ended."""
    if optimizer.available_memory() < sum(each.nbytes for each in model.parameters()):
        raise Unsafe("there is too little free memory to make a copy of the weights")
    return packed(model, packing)


def _gain(engine: Engine, candidate: Any, trials: list[list[int]], check: Check) -> float:
    """Both models take each step in turn, so they see the same cache and the same busy machine."""
    model = engine.model
    times_s: dict[bool, list[tuple[float, float]]] = defaultdict(list)  # By whether the step has one token.
    found, expected = [], []

    def both(**batch: Any) -> Any:
        tokens = batch["input_ids"].shape[1]
        asked = batch | {"logits_to_keep": torch.arange(tokens)} if "logits_to_keep" in batch else batch
        started = time.perf_counter()
        found.append(candidate(**asked).logits[0])
        between = time.perf_counter()
        output = model(**asked)  # It comes last, so that the cache keeps its values.
        times_s[tokens == 1].append((between - started, time.perf_counter() - between))
        expected.append(output.logits[0])
        output.logits = output.logits[:, batch.get("logits_to_keep", slice(None))]
        return output

    engine.model = both
    try:
        for trial in trials:
            engine.run([Prompt(trial, _TRIAL_NEW_TOKENS, GREEDY)])
    finally:
        engine.model = model
    check(torch.cat(found), torch.cat(expected))
    quickest_s = (map(min, zip(*each, strict=True)) for each in times_s.values())
    return statistics.geometric_mean(model_s / candidate_s for candidate_s, model_s in quickest_s)


def _check_same(noise: float, found: torch.Tensor, expected: torch.Tensor) -> None:
    if not (found - expected).abs().max() <= noise * expected.abs().max():
        raise Unsafe("its scores are not those of the model")


def _check_close(found: torch.Tensor, expected: torch.Tensor) -> None:
    odds = found.log_softmax(dim=1), expected.log_softmax(dim=1)
    divergence = torch.nn.functional.kl_div(*odds, reduction="batchmean", log_target=True)
    if not divergence <= MAX_DIVERGENCE:
        raise Unsafe(f"it moves the odds of a token by {divergence:.3f} nats; the limit is {MAX_DIVERGENCE}")
