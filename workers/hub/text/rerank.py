"""Reranking: a cross-encoder scores each document against a query."""

from typing import Any

import numpy as np
import torch
import transformers
from sentence_transformers import CrossEncoder

from workers.hub.forms import RerankForm
from workers.hub.inputs import as_object, parse, refusal
from workers.hub.loading import Loader
from workers.hub.text.base import Asked, TextTask
from workers.hub.text.sentences import load_sentence_model, sentence_encoder, sentence_model_type

MAX_QUERY_CHARS = 10_000  # It is tokenized again for each document.


class Reranking(TextTask[Asked[RerankForm]]):
    def __init__(self, loader: Loader) -> None:
        if sentence_model_type(loader) != "CrossEncoder":
            # The library would give any other model a new head, or ask a language model for a yes or a no.
            loader.check_trained(transformers.AutoModelForSequenceClassification)
        model = load_sentence_model(loader, CrossEncoder)
        if model.num_labels != 1:
            raise ValueError(f"a reranker gives one score, and this model gives {model.num_labels}")
        self.encoder = sentence_encoder(loader, model, "scores")
        self._functions = {None: model.activation_fn, "sigmoid": torch.sigmoid, "none": torch.nn.Identity()}

    def prepare(self, row: Any) -> Asked[RerankForm]:
        form = parse(RerankForm, as_object(row, "query"))
        if len(form.query) > MAX_QUERY_CHARS:
            raise refusal(f"The query is longer than {MAX_QUERY_CHARS} characters")
        pairs = [(form.query, document) for document in form.documents]
        return Asked(form, self.encoder.tokenize(pairs, form), as_list=True)

    def answer(self, prepared: Asked[RerankForm], output: np.ndarray) -> list[dict[str, float]]:
        logits = torch.from_numpy(output).flatten()
        scores = self._functions[prepared.form.function_to_apply](logits).tolist()
        ranked = sorted(enumerate(scores), key=lambda pair: -pair[1])[: prepared.form.top_k]
        return [{"index": index, "score": score} for index, score in ranked]
