"""Embeddings, in our own format and in OpenAI's."""

import base64
import functools
from typing import Any, Literal, NamedTuple

import orjson
import torch
import transformers
from pydantic import AliasChoices, ConfigDict, Field, PositiveInt, field_validator

from ts.context import Context
from workers.hub import OPENAI_PATH
from workers.hub.inputs import Form, Texts, as_object, parse, refusal
from workers.hub.pooling import Pooling, read_json
from workers.hub.task import TextTask


class _EmbedForm(Form):
    inputs: Texts = Field(validation_alias=AliasChoices("inputs", "input", "text"))
    dimensions: PositiveInt | None = None
    prompt_name: str | None = None


class _OpenAIForm(_EmbedForm):
    model_config = ConfigDict(extra="ignore")  # Clients send `user`, and more with each release.

    inputs: Texts = Field(validation_alias="input")
    model: str
    encoding_format: Literal["float", "base64"] | None = None

    @field_validator("inputs", mode="before")
    @classmethod
    def _not_tokens(cls, value: Any) -> Any:
        if isinstance(value, list) and value and isinstance(value[0], int | list):
            raise ValueError("send text, since token ids from another tokenizer mean nothing to this model")
        return value


class _Texts(NamedTuple):
    encoded: list[dict[str, list[int]]]
    prompt: str
    form: _EmbedForm
    as_list: bool


class Embeddings(TextTask[_Texts]):
    def load(self) -> None:
        self._pooling = Pooling(self.folder, self.device)
        two_halves = self.pretrained(transformers.AutoConfig).model_type in ("t5", "mt5", "umt5")
        self.load_text_model(transformers.AutoModelForTextEncoding if two_halves else transformers.AutoModel)
        text_config = read_json(self.folder / "sentence_bert_config.json")
        self.max_tokens = text_config.get("max_seq_length") or self.max_tokens
        self._lower_case = text_config.get("do_lower_case", False)
        config = read_json(self.folder / "config_sentence_transformers.json")
        self._prompts: dict[str, str] = config.get("prompts") or {}
        self._default_prompt: str | None = config.get("default_prompt_name")
        with torch.inference_mode():
            self._width = self.forward([self.encode(["width"])], self._embed)[0].shape[1]

    def example(self) -> Any:
        return {"inputs": "Hello, world"}

    def read(self, row: Any, url_path: str | None) -> _Texts:
        values = as_object(row, "inputs")
        form = parse(_OpenAIForm if url_path == OPENAI_PATH else _EmbedForm, values)
        if form.prompt_name is not None and form.prompt_name not in self._prompts:
            raise refusal(f"prompt_name: this model's prompts are {list(self._prompts)}")
        if (form.dimensions or 0) > self._width:
            raise refusal(f"dimensions: this model's vectors have {self._width}")
        prompt = self._prompts.get(form.prompt_name or self._default_prompt or "") or ""
        texts = [prompt + text for text in form.inputs]
        encoded = self.encode([text.lower() for text in texts] if self._lower_case else texts)
        return _Texts(encoded, prompt, form, any(isinstance(value, list) for value in values.values()))

    def run(self, inputs: list[_Texts], context: Context) -> list[Any]:
        skips = [self._prompt_tokens(each.prompt) for each in inputs]
        answers: dict[int, Any] = {}
        for skip in set(skips):
            members = [index for index, own in enumerate(skips) if own == skip]
            step = functools.partial(self._embed, skip=skip)
            found = self.forward([inputs[index].encoded for index in members], step)
            answers |= {i: _answer(inputs[i], vectors) for i, vectors in zip(members, found, strict=True)}
        return [answers[index] for index in range(len(inputs))]

    def _prompt_tokens(self, prompt: str) -> int:
        """How many tokens at the start of a text are left out of the pooling."""
        if self._pooling.includes_prompt or not prompt:
            return 0
        tokens = self.encode([prompt])[0]["input_ids"]
        return len(tokens) - (tokens[-1] in self.tokenizer.all_special_ids)

    def _embed(self, batch: Any, skip: int = 0) -> torch.Tensor:
        mask = batch["attention_mask"]
        return self._pooling(self.model(**batch)[0], mask * (mask.cumsum(dim=1) > skip))


def _answer(texts: _Texts, vectors: torch.Tensor) -> Any:
    form = texts.form
    if form.dimensions and form.dimensions < vectors.shape[1]:
        vectors = torch.nn.functional.normalize(vectors[:, : form.dimensions])
    if not isinstance(form, _OpenAIForm):
        return (vectors if texts.as_list else vectors[0]).tolist()
    rows: list[Any] = list(vectors.contiguous().numpy())
    if form.encoding_format == "base64":
        rows = [base64.b64encode(row.astype("<f4").tobytes()).decode() for row in rows]
    tokens = sum(len(text["input_ids"]) for text in texts.encoded)
    document = {
        "object": "list",
        "data": [{"object": "embedding", "index": i, "embedding": row} for i, row in enumerate(rows)],
        "model": form.model,
        "usage": {"prompt_tokens": tokens, "total_tokens": tokens},
    }
    return orjson.dumps(document, option=orjson.OPT_SERIALIZE_NUMPY)
