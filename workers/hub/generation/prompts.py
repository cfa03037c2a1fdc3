"""From a request to the tokens that the model continues, within its limits."""

import asyncio
from typing import Any

from workers.hub.generation.decoding import Prompt
from workers.hub.generation.form import GenerateForm
from workers.hub.generation.sampling import Sampling
from workers.hub.task import refusal

_INLINE_CHARS = 2**14  # A longer text is tokenized in a thread, so that it holds up nobody's tokens.


class Prompts:
    """`max_tokens` is the most in one request. `limited_by` names any setting that lowered it."""

    def __init__(
        self, model: Any, tokenizer: Any, *, max_tokens: int, max_new_tokens: int, limited_by: str = ""
    ) -> None:
        self._model = model
        self._tokenizer = tokenizer
        self._max_tokens = max_tokens
        self._max_new_tokens = max_new_tokens
        self._why = f" ({limited_by})" if limited_by else ""
        self._vocabulary: int = len(model.get_input_embeddings().weight)

    async def read(self, form: GenerateForm) -> Prompt:
        text = form.prompt or self._chat(form)
        options = {"add_special_tokens": form.messages is None, "verbose": False}
        if len(text) > _INLINE_CHARS:
            encoded = await asyncio.to_thread(self._tokenizer, text, **options)
        else:
            encoded = self._tokenizer(text, **options)
        tokens = list(encoded["input_ids"])
        if not 0 < len(tokens) < self._max_tokens:
            most = f"{self._max_tokens - 1}{self._why}"
            raise refusal(f"The prompt has {len(tokens)} tokens, and this model takes 1 to {most}")
        if max(tokens) >= self._vocabulary:  # It would fail the step, and with it every other request.
            raise refusal(f"The model has no weights for the token {self._tokenizer.decode([max(tokens)])!r}")
        taken = 1 if self._model.config.is_encoder_decoder else len(tokens)
        room, why = self._max_tokens - taken, self._why
        if self._max_new_tokens < room:
            room, why = self._max_new_tokens, " (config.hub.max_new_tokens)"
        if (form.max_new_tokens or 0) > room:
            raise refusal(f"max_new_tokens can be at most {room} for this model and prompt{why}")
        return Prompt(tokens, form.max_new_tokens or room, Sampling.of(form, self._model.generation_config))

    def _chat(self, form: GenerateForm) -> str:
        if not self._tokenizer.chat_template:
            raise refusal("This model has no chat template; send a prompt instead of messages")
        messages = [message.model_dump(exclude_none=True) for message in form.messages or ()]
        try:
            return str(
                self._tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
            )
        except Exception as error:  # A template raises what it likes, as for roles out of order.
            raise refusal(f"The model's chat template refused the messages: {error}") from None
