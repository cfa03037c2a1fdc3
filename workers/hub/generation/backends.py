"""Choose the fastest way to run a model that gives its own answers, and log the choice."""

import gc
from typing import Any

import torch

from workers.hub.generation.batches import Batches
from workers.hub.generation.decoding import Limits
from workers.hub.generation.engine import Engine, Unsupported
from workers.logs import log


def choose_backend(model: Any, tokenizer: Any, limits: Limits, *, optimize: bool) -> Engine | Batches:
    on_cuda = model.device.type == "cuda"
    attention = model.config._attn_implementation
    for graphs in (True, False) if on_cuda and optimize else (False,):
        try:
            engine = Engine(model, tokenizer, limits, graphs=graphs)
        except Exception as error:
            cause = str(error) if isinstance(error, Unsupported) else f"{type(error).__name__}: {error}"
        else:
            log.info(
                "Generating with continuous batching%s: %d requests at a time, cache of %d tokens (%d MiB)",
                " and CUDA graphs" if graphs else "",
                limits.requests,
                engine.cache_tokens,
                engine.cache_bytes / 2**20,
            )
            return engine
        if graphs:
            log.warning("Generating without CUDA graphs: %s", cause)
        gc.collect()  # The failed engine's cache must go before the next is sized.
        torch.cuda.empty_cache()
        if model.config._attn_implementation != attention:
            model.set_attn_implementation(attention)
    log.warning("Generating in whole batches, since continuous batching cannot run this model: %s", cause)
    return Batches(model, tokenizer, limits)
