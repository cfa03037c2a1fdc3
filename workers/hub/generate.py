"""Text generation: requests run together, and each is streamed until it ends or its client leaves."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Self

import torch
import transformers
from pydantic import AliasChoices, Field, PositiveInt, model_validator

from ts.context import Context
from workers.hub.inputs import MAX_TEXTS, Form, Text, as_object, parse, refusal
from workers.hub.task import Task, token_limit

DEFAULT_NEW_TOKENS = 128
_LEAD_TOKENS = 4  # Of the prompt, decoded with the new text: a word's leading space depends on what precedes.
_GREEDY_BELOW = 1e-3  # Dividing by a smaller temperature overflows, for the same result.


class _Message(Form):
    role: Text
    content: Text


class _GenerateForm(Form):
    prompt: Text | None = Field(None, validation_alias=AliasChoices("prompt", "inputs"))
    messages: list[_Message] | None = Field(None, min_length=1, max_length=MAX_TEXTS)
    max_new_tokens: PositiveInt | None = Field(
        None, validation_alias=AliasChoices("max_new_tokens", "max_tokens")
    )
    temperature: float | None = Field(None, ge=0, le=100)
    top_p: float | None = Field(None, gt=0, le=1)
    stream: bool = True

    @model_validator(mode="after")
    def _one_input(self) -> Self:
        if (self.prompt is None) == (self.messages is None):
            raise ValueError("Give either prompt or messages")
        return self

    def sampling(self) -> dict[str, Any]:
        """What it changes of the model's own generation settings."""
        if self.temperature is not None and self.temperature < _GREEDY_BELOW:
            return {"do_sample": False}
        chosen = self.model_dump(include={"temperature", "top_p"}, exclude_none=True)
        return {"do_sample": True, **chosen} if chosen else {}


@dataclass
class _Sequence:
    prompt: list[int]
    max_new_tokens: int
    sampling: dict[str, Any]
    stream: bool
    tokens: list[int]  # The lead, and then what was generated.
    sent_chars: int  # Of the text of `tokens`.
    position: int = 0  # In the batch.
    done: bool = False


class TextGeneration(Task[_Sequence]):
    def load(self) -> None:
        self._two_halves = self.pretrained(transformers.AutoConfig).is_encoder_decoder
        self.model = self.load_model(
            transformers.AutoModelForSeq2SeqLM if self._two_halves else transformers.AutoModelForCausalLM
        )
        self.tokenizer = self.pretrained(transformers.AutoTokenizer)
        self._max_tokens = token_limit(self.model, self.tokenizer)
        ends = self.model.generation_config.eos_token_id
        self._ends = set(ends) if isinstance(ends, list) else {ends}
        self.tokenizer.padding_side = "right" if self._two_halves else "left"
        self.tokenizer.pad_token = self.tokenizer.pad_token or self.tokenizer.eos_token

    def example(self) -> Any:
        if self.tokenizer.chat_template:
            return {"messages": [{"role": "user", "content": "Tell me a joke."}]}
        return {"prompt": "Once upon a time", "max_new_tokens": min(40, self.options.max_new_tokens)}

    def read(self, row: Any, url_path: str | None) -> _Sequence:
        form = parse(_GenerateForm, as_object(row, "prompt"))
        prompt = self._encode(form)
        if not 0 < len(prompt) < self._max_tokens:
            raise refusal(
                f"The prompt has {len(prompt)} tokens, and this model takes 1 to {self._max_tokens - 1}"
            )
        room = min(self.options.max_new_tokens, self._max_tokens - (1 if self._two_halves else len(prompt)))
        if (form.max_new_tokens or 0) > room:
            raise refusal(f"max_new_tokens can be at most {room} for this model and prompt")
        lead = [] if self._two_halves or form.messages else prompt[-_LEAD_TOKENS:]
        limit = form.max_new_tokens or min(DEFAULT_NEW_TOKENS, room)
        # An envelope wraps only a whole answer, and only a request without one has a body among its inputs.
        stream = form.stream and isinstance(row, dict) and ("body" in row or "data" in row)
        return _Sequence(prompt, limit, form.sampling(), stream, lead, len(self._decode(lead)))

    def run(self, inputs: list[_Sequence], context: Context) -> list[Any]:
        for position, sequence in enumerate(inputs):
            sequence.position = position
            context.set_response_content_type(position, "text/plain; charset=utf-8")
        for group in self._groups(inputs):
            self._generate(group, context)
        return [self._decode(sequence.tokens)[sequence.sent_chars :] for sequence in inputs]

    def _encode(self, form: _GenerateForm) -> list[int]:
        if form.messages is None:
            return list(self.tokenizer(form.prompt, verbose=False)["input_ids"])
        if not self.tokenizer.chat_template:
            raise refusal("This model has no chat template; send a prompt instead of messages")
        messages = [message.model_dump() for message in form.messages]
        try:
            text = self.tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
        except Exception as error:  # A template raises what it likes, as for roles out of order.
            raise refusal(f"The model's chat template refused the messages: {error}") from None
        return list(self.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"])

    def _decode(self, tokens: list[int]) -> str:
        return str(
            self.tokenizer.decode(tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False)
        )

    def _groups(self, waiting: list[_Sequence]) -> Iterator[list[_Sequence]]:
        """A group samples one way, and runs its longest prompt for its most steps, which must fit too."""
        while waiting:
            group = waiting[:1]
            rest: list[_Sequence] = []
            for sequence in waiting[1:]:
                joined = [*group, sequence]
                steps = max(each.max_new_tokens for each in joined)
                length = max(len(each.prompt) for each in joined) + steps
                fits = sequence.sampling == group[0].sampling and length <= self._max_tokens
                (group if fits else rest).append(sequence)
            yield group
            waiting = rest

    def _generate(self, group: list[_Sequence], context: Context) -> None:
        steps = 0

        def after_step(tokens: torch.Tensor, scores: Any, **_: Any) -> torch.Tensor:
            nonlocal steps
            steps += 1
            self._advance(group, tokens[:, -1].tolist(), steps, context)
            return torch.tensor([sequence.done for sequence in group], device=tokens.device)

        batch = self.tokenizer.pad(
            {"input_ids": [sequence.prompt for sequence in group]}, return_tensors="pt"
        )
        self.model.generate(
            **batch.to(self.device),
            **group[0].sampling,
            max_new_tokens=max(sequence.max_new_tokens for sequence in group),
            num_beams=1,  # Beams take back what they have said, so they cannot stream.
            num_return_sequences=1,
            pad_token_id=self.tokenizer.pad_token_id,
            stopping_criteria=transformers.StoppingCriteriaList([after_step]),
        )

    def _advance(self, group: list[_Sequence], tokens: list[int], steps: int, context: Context) -> None:
        pieces = {}
        for sequence, token in zip(group, tokens, strict=True):
            if sequence.done or token in self._ends or context.client_disconnected(sequence.position):
                sequence.done = True
                continue
            sequence.tokens.append(token)
            sequence.done = steps >= sequence.max_new_tokens
            # A character can take several tokens, and reads as U+FFFD until it has them all.
            text = self._decode(sequence.tokens).rstrip("\ufffd") if sequence.stream else ""
            if len(text) > sequence.sent_chars:
                pieces[sequence.position], sequence.sent_chars = text[sequence.sent_chars :], len(text)
        if pieces and context.cl_socket is not None:
            context.cl_socket.send(pieces)
