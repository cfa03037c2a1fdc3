"""The handler of hub models that generate text. Each request is a call of its own, and they share steps."""

import asyncio
import gc
import itertools
from collections.abc import AsyncGenerator
from typing import Any

import torch
import transformers

from relight import Request
from workers.description import Facts
from workers.hub.forms import MAX_TEXT_CHARS, GenerateForm, listed
from workers.hub.generating import end_tokens, report_finish
from workers.hub.generation import EVENTS
from workers.hub.generation.batches import Batches
from workers.hub.generation.decoding import Capacity, Completion, Decoder, current_device
from workers.hub.generation.engine import Engine, Unsupported
from workers.hub.generation.sampling import Prompt, Sampling
from workers.hub.generation.text import NewText
from workers.hub.generation.tuning import tune
from workers.hub.kernels import flash_attentions
from workers.hub.loader import Loader, token_limit
from workers.hub.task import HubHandler, add_up, refusal
from workers.hub.text.lengths import counter, shorten
from workers.logs import log

_INLINE_CHARS = 2**14  # A longer text is tokenized in a thread, so that it holds up nobody's tokens.


class TextGeneration(HubHandler):
    def build(self, loader: Loader) -> Facts:
        config = loader.pretrained(transformers.AutoConfig)  # The model may keep only its part for text.
        self._has_encoder = config.is_encoder_decoder
        model = loader.model(
            transformers.AutoModelForSeq2SeqLM if self._has_encoder else transformers.AutoModelForCausalLM
        )
        self._tokenizer = tokenizer = loader.pretrained(transformers.AutoTokenizer)
        self._max_new_tokens = loader.options.max_new_tokens
        # `generate` would refuse to run with these, and we look for them ourselves.
        self._own_stops = listed(model.generation_config.stop_strings or [])
        model.generation_config.stop_strings = None
        self._settings = model.generation_config
        own_context = token_limit(model, tokenizer)
        context = min(own_context, loader.options.context_tokens or own_context)
        limits = Capacity(loader.spec.batch_size, context, loader.options.cache_tokens)
        backend = choose_backend(model, tokenizer, limits, optimize=loader.optimizer.level != "off")
        if loader.optimizer.level != "off" and model.device.type == "cpu":
            tune(backend, tokenizer, loader.optimizer, shares_weights=loader.optimizer.has_siblings)
            # Weights that have been replaced would stay in memory if they are mapped from a file.
            loader.optimizer.release_memory([each.data_ptr() for each in model.parameters()])
        self._decoder = Decoder(backend, end_tokens(config, model.generation_config, tokenizer))
        self._max_tokens = min(context, backend.cache_tokens)  # In one request.
        option = "cache_tokens" if self._max_tokens < context else "context_tokens"
        self._limited_by = f" (config.hub.{option})" if self._max_tokens < own_context else ""
        self._tokenizing = asyncio.Lock()  # One long prompt at a time, since a request may hold many.
        self._vocabulary = len(model.get_input_embeddings().weight)
        dtype = str(model.dtype).removeprefix("torch.")
        return Facts(example=self._example(), max_input_tokens=self._max_tokens - 1, dtype=dtype)

    async def predict(self, form: GenerateForm, request: Request) -> str | AsyncGenerator[Any, None]:
        prompt = await self._prompt(form, request)
        follows = [] if self._has_encoder or form.messages else prompt.tokens
        text = NewText(self._tokenizer, follows, [*(form.stop or ()), *self._own_stops])
        completion = Completion(prompt, text, abandoned=request.has_left)
        as_events = request.headers.get("accept") == EVENTS
        pieces = self._generate(completion, request, stream=form.stream, as_events=as_events)
        return pieces if form.stream or as_events else "".join([piece async for piece in pieces])

    async def _prompt(self, form: GenerateForm, request: Request) -> Prompt:
        """The tokens that the model continues. Raises a refusal if they are past its limits."""
        messages = form.messages or ()
        chars = len(form.prompt or "") + sum(len(each.role) + len(each.content) for each in messages)
        if add_up(request, "characters", chars) > max(chars, MAX_TEXT_CHARS):  # Instances may share a prompt.
            raise refusal(f"A request's instances may have at most {MAX_TEXT_CHARS} characters in all")
        if chars > _INLINE_CHARS:
            async with self._tokenizing:
                tokens = await asyncio.to_thread(self._tokenize, form)
        else:
            tokens = self._tokenize(form)
        if max(tokens) >= self._vocabulary:  # It would fail the step, and with it every other request.
            raise refusal(f"The model has no weights for the token {self._tokenizer.decode([max(tokens)])!r}")
        room, why = self._max_tokens - (1 if self._has_encoder else len(tokens)), self._limited_by
        if self._max_new_tokens < room:
            room, why = self._max_new_tokens, " (config.hub.max_new_tokens)"
        if (form.max_new_tokens or 0) > room:
            raise refusal(f"max_new_tokens can be at most {room} for this model and prompt{why}")
        return Prompt(tokens, form.max_new_tokens or room, Sampling.of(form, self._settings))

    def _tokenize(self, form: GenerateForm) -> list[int]:
        """Raises a refusal for a prompt that is too long, having read only as much of it as shows that."""
        text, most = form.prompt or self._chat(form), self._max_tokens - 1
        takes = f"this model takes 1 to {most}{self._limited_by}"
        if len(shorten(counter(self._tokenizer), text, most)) < len(text):
            raise refusal(f"The prompt has more than {most} tokens, and {takes}")
        tokens: list[int] = self._tokenizer.encode(text, add_special_tokens=not form.messages, verbose=False)
        if not 0 < len(tokens) <= most:
            raise refusal(f"The prompt has {len(tokens)} tokens, and {takes}")
        return tokens

    def _chat(self, form: GenerateForm) -> Any:
        if not self._tokenizer.chat_template:
            raise refusal("This model has no chat template; send a prompt instead of messages")
        messages = [message.model_dump(exclude_none=True) for message in form.messages or ()]
        try:
            return self._tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
        except Exception as error:  # A template raises what it likes, as for roles out of order.
            raise refusal(f"The model's chat template refused the messages: {error}") from None

    async def _generate(
        self, completion: Completion, request: Request, *, stream: bool, as_events: bool
    ) -> AsyncGenerator[Any, None]:
        """Unless `stream`, the last piece is the only one."""
        self._decoder.start(completion)
        try:
            text = await completion.read()
            while not completion.ended:
                if stream and text:
                    yield {"text": text} if as_events else text
                    text = ""
                else:
                    request.report_progress()
                text += await completion.read()
        finally:
            completion.end()
        if completion.finish_reason:
            report_finish(request, completion.finish_reason)
        if as_events or text:
            yield _last_event(completion, text) if as_events else text

    def _example(self) -> Any:
        if self._tokenizer.chat_template:
            return {"messages": [{"role": "user", "content": "Tell me a joke."}]}
        return {"prompt": "Once upon a time", "max_new_tokens": min(40, self._max_new_tokens)}


def _last_event(completion: Completion, text: str) -> dict[str, Any]:
    return {
        "text": text,
        "finish_reason": completion.finish_reason,
        "stop_sequence": completion.text.stopped_at,
        "prompt_tokens": len(completion.prompt.tokens),
        "completion_tokens": completion.new_tokens,
    }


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
