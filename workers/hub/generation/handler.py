"""The handler of hub models that generate text. Each request is a call of its own, and they share steps."""

import contextlib
import gc
import itertools
from collections.abc import AsyncGenerator
from typing import Any

import torch
import transformers

from relight import Request
from workers.description import Facts, Json
from workers.hub.generation import EVENTS
from workers.hub.generation.adapters import add_adapters, cannot_share, has_own_files, own_files, own_settings
from workers.hub.generation.batches import Batches
from workers.hub.generation.decoding import Capacity, Decoder, current_device
from workers.hub.generation.engine import Engine, Unsupported
from workers.hub.generation.forms import GenerateForm
from workers.hub.generation.prompts import Limits, Prompter
from workers.hub.generation.tuning import tune
from workers.hub.kernels import flash_attentions
from workers.hub.loader import Loader, token_limit
from workers.hub.task import HubHandler, refusal
from workers.logs import log


class TextGeneration(HubHandler):
    def build(self, loader: Loader) -> Facts:
        config, options = loader.pretrained(transformers.AutoConfig), loader.options
        has_encoder = config.is_encoder_decoder  # The model may keep only its part of `config` for text.
        model = loader.model(
            transformers.AutoModelForSeq2SeqLM if has_encoder else transformers.AutoModelForCausalLM
        )
        tokenizer, settings = loader.pretrained(transformers.AutoTokenizer), model.generation_config
        # `generate` would refuse to run with these, and we look for them ourselves.
        stops, settings.stop_strings = settings.stop_strings, None
        self._offsets = add_adapters(model, loader.spec.adapters)
        own_context = token_limit(model, tokenizer)
        context = min(own_context, options.context_tokens or own_context)
        backend = self._backend_for(loader, model, tokenizer, context)
        self._decoder = Decoder(backend)
        tokens = min(context, backend.cache_tokens)
        option = "cache_tokens" if tokens < context else "context_tokens"
        limits = Limits(
            has_encoder=has_encoder,
            vocabulary=len(model.get_input_embeddings().weight),
            tokens=tokens,
            set_by=f" (config.hub.{option})" if tokens < own_context else "",
            scored_tokens=backend.most_scored_tokens,
            new_tokens=options.max_new_tokens,
            caps_new_tokens="max_new_tokens" in options.model_fields_set,
        )
        self._prompter = Prompter(tokenizer, config, settings, stops, limits)
        self._own_prompters = {
            name: _own_prompter(loader, model, name, limits)
            for name, folder in loader.spec.adapters.items()
            if has_own_files(folder)
        }
        example: Json = {"prompt": "Once upon a time", "max_new_tokens": min(40, options.max_new_tokens)}
        if tokenizer.chat_template:
            example = {"messages": [{"role": "user", "content": "Tell me a joke."}]}
        dtype = str(model.dtype).removeprefix("torch.")
        return Facts(example=example, max_input_tokens=tokens - 1, dtype=dtype)

    def _backend_for(self, loader: Loader, model: Any, tokenizer: Any, context: int) -> Engine | Batches:
        capacity = Capacity(loader.spec.batch_size, context, loader.options.cache_tokens)
        backend = choose_backend(model, tokenizer, capacity, optimize=loader.optimizer.level != "off")
        if self._offsets and isinstance(backend, Batches):
            raise cannot_share("config.hub.adapters: the model generates in whole batches")
        if loader.optimizer.level != "off" and model.device.type == "cpu":
            tune(backend, tokenizer, loader.optimizer, shares_weights=loader.optimizer.has_siblings)
            # Weights that have been replaced would stay in memory if they are mapped from a file.
            loader.optimizer.release_memory([each.data_ptr() for each in model.parameters()])
        return backend

    async def predict(self, form: GenerateForm, request: Request) -> str | AsyncGenerator[Any, None]:
        if form.adapter is not None and form.adapter not in self._offsets:
            raise refusal(f"adapter: this model's adapters are {list(self._offsets)}")
        name = form.adapter or ""
        prompter = self._own_prompters.get(name, self._prompter)
        reply = await prompter.reply_to(form, request, self._decoder, self._offsets.get(name, 0))
        events = reply.events(self._decoder, request)
        # Plain text has no place for calls or logprobs.
        if request.headers.get("accept") == EVENTS or form.offered or form.alternatives is not None:
            return events
        return _texts(events) if form.stream else "".join([event["text"] async for event in events])


def _own_prompter(loader: Loader, model: Any, name: str, limits: Limits) -> Prompter:
    """For an adapter that brings a tokenizer or settings."""
    with own_files(loader, name) as own:
        tokenizer, config = map(own.pretrained, (transformers.AutoTokenizer, transformers.AutoConfig))
        settings = own_settings(own, model, name)
    return Prompter(tokenizer, config, settings, settings.stop_strings, limits)


async def _texts(events: AsyncGenerator[Json, None]) -> AsyncGenerator[str, None]:
    async with contextlib.aclosing(events):
        async for event in events:
            if event["text"]:
                yield event["text"]


def choose_backend(model: Any, tokenizer: Any, limits: Capacity, *, optimize: bool) -> Engine | Batches:
    """The fastest way to run the model that gives its own answers. The choice is logged."""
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
