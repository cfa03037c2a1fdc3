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
from workers.hub.forms import MAX_TEXTS, EntitiesForm, like, listed
from workers.hub.loader import Loader
from workers.hub.task import HubHandler, refusal
from workers.hub.text.encoders import TokenEncoder, Tokens, logits_of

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
    owners: list[int]  # For each window, the position of its text.
    offsets: list[list[tuple[int, int]]]
    special: list[list[int]]


class TokenClassification(HubHandler):
    def build(self, loader: Loader) -> Facts:
        self.encoder = TokenEncoder(loader, transformers.AutoModelForTokenClassification, logits_of)
        self._pipeline = transformers.TokenClassificationPipeline(
            model=self.encoder.model, tokenizer=self.encoder.tokenizer, device=loader.device
        )
        return self.encoder.facts()

    def prepare(self, form: EntitiesForm, request: Request) -> _Windows:
        most = self.encoder.max_tokens // 2
        if (form.stride or 0) > most:
            raise refusal(f"stride: at most {most} for this model")
        features = self.encoder.tokenizer(
            listed(form.inputs),
            truncation=True,
            stride=most // 2 if form.stride is None else form.stride,
            return_overflowing_tokens=True,
            return_offsets_mapping=True,
            return_special_tokens_mask=True,
        )
        owners = features.pop("overflow_to_sample_mapping")
        offsets = features.pop("offset_mapping")
        special = features.pop("special_tokens_mask")
        if len(owners) > MAX_TEXTS:
            raise refusal(
                f"The texts fill {len(owners)} of the model's windows, and a request may fill {MAX_TEXTS}"
            )
        tokens = Tokens.of(features).within(self.encoder.max_tokens)
        request.reserve(size=tokens.total * _ENTITY_BYTES)
        return _Windows(form, tokens, owners, offsets, special)

    def predict(self, batch: list[_Windows], requests: list[Request]) -> list[list[Entity | list[Entity]]]:
        return list(map(self._answer, batch, self.encoder.run(batch, requests)))

    def _answer(self, prepared: _Windows, output: np.ndarray) -> Any:
        texts = listed(prepared.form.inputs)
        answers = [
            self._entities(prepared, texts[owner], list(windows), output)
            for owner, windows in itertools.groupby(range(len(output)), prepared.owners.__getitem__)
        ]
        return like(prepared.form.inputs, answers)

    def _entities(self, prepared: _Windows, text: str, windows: list[int], logits: np.ndarray) -> Any:
        outputs = [
            {
                "sentence": text,
                "logits": [torch.from_numpy(logits[window][: len(prepared.special[window])])],
                "input_ids": [prepared.tokens.texts[window]["input_ids"]],
                "offset_mapping": [prepared.offsets[window]],
                "special_tokens_mask": [torch.tensor(prepared.special[window])],
            }
            for window in windows
        ]
        strategy = AggregationStrategy(prepared.form.aggregation_strategy)
        entities = self._pipeline.postprocess(outputs, strategy, prepared.form.ignore_labels)
        return [entity | {"score": float(entity["score"])} for entity in entities]
