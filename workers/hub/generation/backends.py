"""Choose the fastest way to run a model that gives its own answers, and log the choice."""

import gc
import itertools
from typing import Any

import torch

from workers.hub.generation.batches import Batches
from workers.hub.generation.decoding import Capacity, current_device
from workers.hub.generation.engine import Engine, Unsupported
from workers.hub.loading.kernels import flash_attentions
from workers.logs import log


def choose_backend(model: Any, tokenizer: Any, limits: Capacity, *, optimize: bool) -> Engine | Batches:
    own = model.config._attn_implementation
    attentions = [*(flash_attentions(model) if optimize else ()), own]
    with_graphs = (True, False) if model.device.type == "cuda" and optimize else (False,)
    for attention, graphs in itertools.product(attentions, with_graphs):
        try:
            with current_device(model.device):
                engine = Engine(model, tokenizer, limits, attention=attention, graphs=graphs)
        except Exception as error:
            cause = str(error) if isinstance(error, Unsupported) else f"{type(error).__name__}: {error}"
        else:
            log.info(
                "Generating with continuous batching%s%s: %d requests at a time, cache of %d tokens (%d MiB)",
                "" if attention == own else f", {attention}",
                " and CUDA graphs" if graphs else "",
                limits.requests,
                engine.cache_tokens,
                engine.cache_bytes / 2**20,
            )
            return engine
        if graphs or attention != own:
            log.warning("Generating without %s: %s", "CUDA graphs" if graphs else attention, cause)
        gc.collect()  # The failed engine's cache must go before the next is sized.
        torch.cuda.empty_cache()
        if model.config._attn_implementation != own:
            model.set_attn_implementation(own)
    log.warning("Generating in whole batches, since continuous batching cannot run this model: %s", cause)
    return Batches(model, tokenizer, limits)
