"""The handler of hub models that generate text. Each request is a call of its own, and they share steps."""

import asyncio
import contextlib
import copy
import gc
import itertools
from collections.abc import AsyncGenerator
from typing import Any, Self

import torch
import transformers

from relight import Request
from workers.description import Facts, Json
from workers.hub.forms import MAX_TEXT_CHARS, listed
from workers.hub.generating import end_tokens
from workers.hub.generation import EVENTS
from workers.hub.generation.adapters import add_adapters, cannot_share, has_own_files, own_files, own_settings
from workers.hub.generation.batches import Batches
from workers.hub.generation.chat import Chat, has_history
from workers.hub.generation.decoding import Capacity, Completion, Decoder, current_device
from workers.hub.generation.engine import Engine, Unsupported
from workers.hub.generation.forms import GenerateForm
from workers.hub.generation.grammar import Grammars
from workers.hub.generation.logprobs import Speller
from workers.hub.generation.replies import Reply
from workers.hub.generation.sampling import Prompt, Sampling
from workers.hub.generation.text import NewText, decode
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
        self._read_files(loader, config, model.generation_config)
        tokenizer, offsets = self._tokenizer, add_adapters(model, loader.spec.adapters)
        self._default_new_tokens = loader.options.max_new_tokens
        # As a default it only keeps a reply from running on. As someone's choice it is a limit too.
        self._caps_new_tokens = "max_new_tokens" in loader.options.model_fields_set
        own_context = token_limit(model, tokenizer)
        context = min(own_context, loader.options.context_tokens or own_context)
        limits = Capacity(loader.spec.batch_size, context, loader.options.cache_tokens)
        backend = choose_backend(model, tokenizer, limits, optimize=loader.optimizer.level != "off")
        if offsets and isinstance(backend, Batches):
            raise cannot_share("config.hub.adapters: the model generates in whole batches")
        if loader.optimizer.level != "off" and model.device.type == "cpu":
            tune(backend, tokenizer, loader.optimizer, shares_weights=loader.optimizer.has_siblings)
            # Weights that have been replaced would stay in memory if they are mapped from a file.
            loader.optimizer.release_memory([each.data_ptr() for each in model.parameters()])
        self._decoder = Decoder(backend)
        self._most_scored_tokens = backend.most_scored_tokens
        self._max_tokens = min(context, backend.cache_tokens)  # In one request.
        option = "cache_tokens" if self._max_tokens < context else "context_tokens"
        self._limited_by = f" (config.hub.{option})" if self._max_tokens < own_context else ""
        self._tokenizing = asyncio.Lock()  # One long prompt at a time, since a request may hold many.
        self._compiling = asyncio.Lock()  # One grammar at a time, so that the steps keep their cores.
        self._vocabulary = len(model.get_input_embeddings().weight)
        self._offset = 0
        self._adapters = {name: self._for_adapter(loader, model, name, offsets[name]) for name in offsets}
        dtype = str(model.dtype).removeprefix("torch.")
        return Facts(example=self._example(), max_input_tokens=self._max_tokens - 1, dtype=dtype)

    def _read_files(self, loader: Loader, config: Any, settings: Any) -> None:
        """All that an adapter may have its own of, apart from weights."""
        self._tokenizer = tokenizer = loader.pretrained(transformers.AutoTokenizer)
        # `generate` would refuse to run with these, and we look for them ourselves.
        self._own_stops, settings.stop_strings = listed(settings.stop_strings or []), None
        self._settings, self._ends = settings, end_tokens(config, settings, tokenizer)
        self._chat, self._speller = Chat(tokenizer, config), Speller(tokenizer)
        self._grammars = Grammars(tokenizer, self._ends)

    def _for_adapter(self, loader: Loader, model: Any, name: str, offset: int) -> Self:
        """A copy of this handler, with the same decoder."""
        handler = copy.copy(self)
        handler._offset = offset
        if has_own_files(loader.spec.adapters[name]):
            with own_files(loader, name) as own:
                handler._read_files(
                    own, own.pretrained(transformers.AutoConfig), own_settings(own, model, name)
                )
        return handler

    async def predict(self, form: GenerateForm, request: Request) -> str | AsyncGenerator[Any, None]:
        if form.adapter is not None and form.adapter not in self._adapters:
            raise refusal(f"adapter: this model's adapters are {list(self._adapters)}")
        handler = self if form.adapter is None else self._adapters[form.adapter]
        return await handler._answer(form, request)

    async def _answer(self, form: GenerateForm, request: Request) -> str | AsyncGenerator[Any, None]:
        text, prompt = await self._prompt(form, request)
        starts_afresh = self._has_encoder or (form.messages and not form.continue_final_message)
        # A model's own stop strings end its prose, and a call that must be made has none.
        stops = (
            [] if form.must_call else [*(form.stop or ()), *([] if prompt.constraint else self._own_stops)]
        )
        follows = [] if starts_afresh else prompt.tokens
        new_text = NewText(self._tokenizer, follows, stops, hide_special=not form.offered)
        completion = Completion(prompt, new_text, self._ends, abandoned=request.has_left)
        reply = Reply(
            completion, self._chat.reader(form, text), self._speller, form, echoed=text if form.echo else ""
        )
        events = reply.events(self._decoder, request)
        # Plain text has no place for calls or logprobs.
        if request.headers.get("accept") == EVENTS or form.offered or prompt.alternatives is not None:
            return events
        return _texts(events) if form.stream else "".join([event["text"] async for event in events])

    async def _prompt(self, form: GenerateForm, request: Request) -> tuple[str, Prompt]:
        """What the model continues, as text and as tokens. Raises a refusal if it is past a limit."""
        inputs = {"prompt", "messages", "tools", "chat_template_kwargs"}
        chars = _chars_in(form.model_dump(include=inputs)) + len(form.prompt_token_ids or ())
        if add_up(request, "characters", chars) > max(chars, MAX_TEXT_CHARS):  # Instances may share a prompt.
            raise refusal(f"A request's instances may have at most {MAX_TEXT_CHARS} characters in all")
        if chars > _INLINE_CHARS or form.offered or has_history(form):
            async with self._tokenizing:
                text, tokens = await asyncio.to_thread(self._tokenize, form)
        else:
            text, tokens = self._tokenize(form)
        prompt = Prompt(
            tokens, self._new_tokens(form, tokens), Sampling.of(form, self._settings), offset=self._offset
        )
        prompt.bias, prompt.alternatives = form.logit_bias, form.alternatives
        prompt.scores_prompt = form.echo and form.alternatives is not None
        self._check_tokens("logit_bias", list(form.logit_bias or ()))
        if prompt.scores_prompt and self._has_encoder:
            raise refusal("echo: a model with an encoder gives no logprobs for its prompt")
        if prompt.scores_prompt and len(tokens) > (most := self._most_scored_tokens):
            raise refusal(f"echo: this model gives logprobs for a prompt of up to {most} tokens")
        if form.is_constrained:
            async with self._compiling:
                prompt.constraint = await asyncio.to_thread(self._grammars.constraint, form)
        return text, prompt

    def _tokenize(self, form: GenerateForm) -> tuple[str, list[int]]:
        """Raises a refusal for a prompt that is too long, having read only as much of it as shows that."""
        most = self._max_tokens - 1
        takes = f"this model takes 1 to {most}{self._limited_by}"
        text, tokens = self._chat.render(form) if form.messages else form.prompt or "", form.prompt_token_ids
        if len(shorten(counter(self._tokenizer), text, most)) < len(text):
            raise refusal(f"The prompt has more than {most} tokens, and {takes}")
        tokens = tokens or self._tokenizer.encode(text, add_special_tokens=not form.messages, verbose=False)
        if not 0 < len(tokens) <= most:
            raise refusal(f"The prompt has {len(tokens)} tokens, and {takes}")
        if form.prompt_token_ids:
            self._check_tokens("prompt", tokens)
            return decode(self._tokenizer, tokens) if form.echo else "", tokens
        if max(tokens) >= self._vocabulary:
            raise refusal(f"The model has no weights for the token {self._tokenizer.decode([max(tokens)])!r}")
        return text, tokens

    def _check_tokens(self, parameter: str, tokens: list[int]) -> None:
        """An unknown token would fail the step, and with it every other request."""
        if (last := max(tokens, default=0)) >= self._vocabulary:
            raise refusal(
                f"{parameter}: this model's token ids end at {self._vocabulary - 1}, not {last!s:.30}"
            )

    def _new_tokens(self, form: GenerateForm, tokens: list[int]) -> int:
        room, why = self._max_tokens - (1 if self._has_encoder else len(tokens)), self._limited_by
        if form.max_new_tokens is None:
            return min(room, self._default_new_tokens)
        if self._caps_new_tokens and self._default_new_tokens < room:
            room, why = self._default_new_tokens, " (config.hub.max_new_tokens)"
        if form.max_new_tokens > room:
            raise refusal(f"max_new_tokens can be at most {room} for this model and prompt{why}")
        return max(form.max_new_tokens, 1)  # Reading a prompt always gives one token.

    def _example(self) -> Any:
        if self._tokenizer.chat_template:
            return {"messages": [{"role": "user", "content": "Tell me a joke."}]}
        return {"prompt": "Once upon a time", "max_new_tokens": min(40, self._default_new_tokens)}


def _chars_in(value: Any) -> int:
    if isinstance(value, dict | list):
        return sum(map(_chars_in, value.values() if isinstance(value, dict) else value))
    return len(value) if isinstance(value, str) else 0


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
