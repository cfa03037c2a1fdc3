"""From a request to the prompt that a backend continues, within the model's limits, and to its reply."""

import asyncio
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from relight import Request
from workers.hub.forms import MAX_TEXT_CHARS, listed
from workers.hub.generating import end_tokens
from workers.hub.generation.chat.grammar import Grammars
from workers.hub.generation.chat.template import Chat, has_history
from workers.hub.generation.decoding import Completion, Decoder
from workers.hub.generation.forms import GenerateForm
from workers.hub.generation.logprobs import Speller
from workers.hub.generation.replies import Reply
from workers.hub.generation.sampling import Prompt, Sampling
from workers.hub.generation.text import NewText, decode
from workers.hub.task import add_up, refusal
from workers.hub.text.lengths import counter, shorten

_INLINE_CHARS = 2**14  # A longer text is tokenized in a thread, so that it holds up nobody's tokens.
_GRAMMARS_AT_ONCE = 2  # A slow one holds up no other, and the steps keep most of their cores.


@dataclass(frozen=True, kw_only=True)
class Limits:
    """One model's, which its adapters share."""

    has_encoder: bool
    vocabulary: int
    tokens: int  # In one request.
    set_by: str  # Names the option that made `tokens` less than the model's context, if one did.
    scored_tokens: float
    new_tokens: int  # For a request that does not say.
    caps_new_tokens: bool  # Whether no request may ask for more.
    # One long prompt at a time, since a request may hold many.
    tokenizing: asyncio.Lock = field(default_factory=asyncio.Lock)
    compiling: asyncio.Semaphore = field(default_factory=lambda: asyncio.Semaphore(_GRAMMARS_AT_ONCE))


class Prompter:
    """Holds all that an adapter may have its own of, apart from weights."""

    def __init__(self, tokenizer: Any, config: Any, settings: Any, stops: Any, limits: Limits) -> None:
        """`settings` is a generation_config, and `stops` are its stop strings."""
        self._tokenizer, self._settings, self._limits = tokenizer, settings, limits
        self._own_stops, self._ends = listed(stops or []), end_tokens(config, settings, tokenizer)
        self._chat, self._speller = Chat(tokenizer, config), Speller(tokenizer)
        self._grammars = Grammars(tokenizer, self._ends)

    async def reply_to(self, form: GenerateForm, request: Request, decoder: Decoder, offset: int) -> Reply:
        """It has yet to start. `offset` chooses an adapter."""
        text, prompt = await self._prompt(form, request, decoder, offset)
        starts_afresh = self._limits.has_encoder or (form.messages and not form.continue_final_message)
        follows = [] if starts_afresh else prompt.tokens
        new_text = NewText(self._tokenizer, follows, self._stops(form), hide_special=not form.offered)
        completion = Completion(prompt, new_text, self._ends, abandoned=request.has_left)
        echoed = text if form.echo else ""
        return Reply(completion, self._chat.reader(form, text), self._speller, form, echoed=echoed)

    def _stops(self, form: GenerateForm) -> list[str]:
        """A call that must be made is never cut, and the model's own stop strings are only for prose."""
        if form.must_call:
            return []
        return [*(form.stop or ()), *([] if form.is_constrained else self._own_stops)]

    async def _prompt(
        self, form: GenerateForm, request: Request, decoder: Decoder, offset: int
    ) -> tuple[str, Prompt]:
        """What the model continues, as text and as tokens. Raises a refusal if it is past a limit."""
        limits, inputs = self._limits, {"prompt", "messages", "tools", "chat_template_kwargs"}
        chars = _chars_in(form.model_dump(include=inputs)) + len(form.prompt_token_ids or ())
        if add_up(request, "characters", chars) > max(chars, MAX_TEXT_CHARS):  # Instances may share a prompt.
            raise refusal(f"A request's instances may have at most {MAX_TEXT_CHARS} characters in all")
        if chars > _INLINE_CHARS or form.offered or has_history(form):
            async with limits.tokenizing:
                text, tokens = await decoder.aside(partial(self._tokenize, form))
        else:
            text, tokens = self._tokenize(form)
        prompt = Prompt(
            tokens,
            self._new_tokens(form, tokens),
            Sampling.of(form, self._settings),
            bias=form.logit_bias,
            alternatives=form.alternatives,
            scores_prompt=form.echo and form.alternatives is not None,
            offset=offset,
        )
        self._check_tokens("logit_bias", list(form.logit_bias or ()))
        if prompt.scores_prompt and limits.has_encoder:
            raise refusal("echo: a model with an encoder gives no logprobs for its prompt")
        if prompt.scores_prompt and len(tokens) > (most := limits.scored_tokens):
            raise refusal(f"echo: this model gives logprobs for a prompt of up to {most} tokens")
        if form.is_constrained:
            async with limits.compiling:
                prompt.constraint = await decoder.aside(partial(self._grammars.constraint, form))
        return text, prompt

    def _tokenize(self, form: GenerateForm) -> tuple[str, list[int]]:
        """Raises a refusal for a prompt that is too long, having read only as much of it as shows that."""
        most = self._limits.tokens - 1
        takes = f"this model takes 1 to {most}{self._limits.set_by}"
        text, tokens = self._chat.render(form) if form.messages else form.prompt or "", form.prompt_token_ids
        if len(shorten(counter(self._tokenizer), text, most)) < len(text):
            raise refusal(f"The prompt has more than {most} tokens, and {takes}")
        tokens = tokens or self._tokenizer.encode(text, add_special_tokens=not form.messages, verbose=False)
        if not 0 < len(tokens) <= most:
            raise refusal(f"The prompt has {len(tokens)} tokens, and {takes}")
        if form.prompt_token_ids:
            self._check_tokens("prompt", tokens)
            return decode(self._tokenizer, tokens) if form.echo else "", tokens
        if max(tokens) >= self._limits.vocabulary:
            raise refusal(f"The model has no weights for the token {self._tokenizer.decode([max(tokens)])!r}")
        return text, tokens

    def _check_tokens(self, parameter: str, tokens: list[int]) -> None:
        """An unknown token would fail the step, and with it every other request."""
        if (last := max(tokens, default=0)) >= self._limits.vocabulary:
            raise refusal(
                f"{parameter}: this model's token ids end at {self._limits.vocabulary - 1}, not {last!s:.30}"
            )

    def _new_tokens(self, form: GenerateForm, tokens: list[int]) -> int:
        limits = self._limits
        room, why = limits.tokens - (1 if limits.has_encoder else len(tokens)), limits.set_by
        if form.max_new_tokens is None:
            return min(room, limits.new_tokens)
        if limits.caps_new_tokens and limits.new_tokens < room:
            room, why = limits.new_tokens, " (config.hub.max_new_tokens)"
        if form.max_new_tokens > room:
            raise refusal(f"max_new_tokens can be at most {room} for this model and prompt{why}")
        return max(form.max_new_tokens, 1)  # Reading a prompt always gives one token.


def _chars_in(value: Any) -> int:
    if isinstance(value, dict | list):
        return sum(map(_chars_in, value.values() if isinstance(value, dict) else value))
    return len(value) if isinstance(value, str) else 0
