"""Token classification: the names, places or parts of speech in a text, and where each one stands."""

import itertools
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers
from transformers.pipelines import AggregationStrategy

from workers.hub.forms import MAX_TEXTS, EntitiesForm
from workers.hub.inputs import as_object, parse, refusal
from workers.hub.loading import Loader
from workers.hub.text.base import TextTask, sent_a_list
from workers.hub.text.encoders import TokenEncoder, logits_of
from workers.hub.text.tokens import Tokens

_ENTITY_BYTES = 200  # As indented JSON. At worst, every token is an entity.


class _Windows(NamedTuple):
    form: EntitiesForm
    tokens: Tokens  # A row for each window of each text.
    owners: list[int]  # For each window, the position of its text.
    offsets: list[list[tuple[int, int]]]
    special: list[list[int]]
    as_list: bool


class TokenClassification(TextTask[_Windows]):
    def __init__(self, loader: Loader) -> None:
        kind = transformers.AutoModelForTokenClassification
        self.encoder = TokenEncoder(loader, kind, logits_of)
        self._pipeline = transformers.TokenClassificationPipeline(
            model=self.encoder.model, tokenizer=self.encoder.tokenizer, device=loader.device
        )

    def prepare(self, row: Any) -> _Windows:
        values = as_object(row, "inputs")
        form = parse(EntitiesForm, values)
        most = self.encoder.max_tokens // 2
        if (form.stride or 0) > most:
            raise refusal(f"stride: at most {most} for this model")
        features = self.encoder.tokenizer(
            form.inputs,
            truncation=True,
            stride=most // 2 if form.stride is None else form.stride,
            return_overflowing_tokens=True,
            return_offsets_mapping=True,
            return_special_tokens_mask=True,
        )
        extras = map(features.pop, ("overflow_to_sample_mapping", "offset_mapping", "special_tokens_mask"))
        owners, offsets, special = extras
        if len(owners) > MAX_TEXTS:
            raise refusal(
                f"The texts fill {len(owners)} of the model's windows, and a request may fill {MAX_TEXTS}"
            )
        tokens = Tokens.of(features).within(self.encoder.max_tokens)
        return _Windows(form, tokens, owners, offsets, special, sent_a_list(values))

    def answer(self, prepared: _Windows, output: np.ndarray) -> Any:
        answers = [
            self._entities(prepared, prepared.form.inputs[owner], list(windows), output)
            for owner, windows in itertools.groupby(range(len(output)), prepared.owners.__getitem__)
        ]
        return answers if prepared.as_list else answers[0]

    def most_reply_bytes(self, prepared: _Windows, number_bytes: int) -> int:
        return prepared.tokens.total * _ENTITY_BYTES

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
