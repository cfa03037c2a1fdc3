"""Token classification: the names, places or parts of speech in a text, and where each one stands."""

import itertools
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers
from transformers.pipelines import AggregationStrategy
from typing_extensions import TypedDict

from relight import Request
from workers.description import Facts
from workers.hub.forms import EntitiesForm, like, listed
from workers.hub.labels import clean_labels
from workers.hub.loader import Loader
from workers.hub.task import HubHandler, refusal
from workers.hub.text.encoders import TokenEncoder, Tokens, logits_of
from workers.hub.text.windows import Frame, Window

_ENTITY_BYTES = 200  # At worst, every token is an entity.


class Entity(TypedDict, total=False):
    entity_group: str
    entity: str  # With `index`, when tokens are not grouped.
    score: float
    index: int
    word: str
    start: int
    end: int


class _Windows(NamedTuple):
    form: EntitiesForm
    tokens: Tokens  # A row for each window of each text.
    windows: list[Window]


class TokenClassification(HubHandler):
    def build(self, loader: Loader) -> Facts:
        self.encoder = TokenEncoder(loader, transformers.AutoModelForTokenClassification, logits_of)
        self._frame = Frame(self.encoder.tokenizer)
        clean_labels(self.encoder.model.config)
        self._pipeline = transformers.TokenClassificationPipeline(
            model=self.encoder.model, tokenizer=self.encoder.tokenizer, device=loader.device
        )
        return self.encoder.facts()

    def prepare(self, form: EntitiesForm, request: Request) -> _Windows:
        most = self.encoder.max_tokens // 2
        if (form.stride or 0) > most:
            raise refusal(f"stride: at most {most} for this model")
        stride = most // 2 if form.stride is None else form.stride
        windows, tokens = self._frame.windows(listed(form.inputs), self.encoder.max_tokens, stride)
        request.reserve(size=tokens.total * _ENTITY_BYTES)
        return _Windows(form, tokens.counted_in(request), windows)

    def predict(self, batch: list[_Windows], requests: list[Request]) -> list[list[Entity | list[Entity]]]:
        return list(map(self._answer, batch, self.encoder.run(batch, requests)))

    def _answer(self, prepared: _Windows, output: np.ndarray) -> Any:
        form, texts = prepared.form, listed(prepared.form.inputs)
        strategy, ignored = AggregationStrategy(form.aggregation_strategy), set(form.ignore_labels)
        answers = []
        windows = zip(prepared.windows, output, strict=True)
        for owner, own in itertools.groupby(windows, lambda each: each[0].owner):
            outputs = [_for_pipeline(texts[owner], window, logits) for window, logits in own]
            entities = self._pipeline.postprocess(outputs, strategy, ignored)
            for entity in entities:
                entity["score"] = float(entity["score"])
            answers.append(entities)
        return like(form.inputs, answers)


def _for_pipeline(text: str, window: Window, logits: np.ndarray) -> dict[str, Any]:
    tokens, special = np.zeros(len(logits), window.tokens.dtype), np.ones(len(logits), bool)
    own = slice(window.first, window.first + len(window.tokens))
    tokens[own], special[own] = window.tokens, False
    return {
        "sentence": text,
        "logits": [torch.from_numpy(logits)],
        "input_ids": [tokens["id"]],
        "offset_mapping": [np.column_stack([tokens["start"], tokens["end"]])],
        "special_tokens_mask": [torch.from_numpy(special)],
    }
