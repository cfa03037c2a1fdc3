"""Reranking: a cross-encoder scores each document against a query."""

import numpy as np
import torch
import transformers
from sentence_transformers import CrossEncoder
from typing_extensions import TypedDict

from relight import Request
from workers.description import Facts
from workers.hub.forms import RerankForm
from workers.hub.loader import Loader
from workers.hub.task import HubHandler, refusal
from workers.hub.text.encoders import Tokenized
from workers.hub.text.sentences import load_sentence_model, sentence_encoder, sentence_model_type

MAX_QUERY_CHARS = 10_000  # It is tokenized again for each document.


class Ranked(TypedDict):
    index: int
    score: float


class Reranking(HubHandler):
    def build(self, loader: Loader) -> Facts:
        if sentence_model_type(loader) != "CrossEncoder":
            # The library would give any other model a new head, or ask a language model for a yes or a no.
            loader.check_trained(transformers.AutoModelForSequenceClassification)
        model = load_sentence_model(loader, CrossEncoder)
        if model.num_labels != 1:
            raise ValueError(f"a reranker gives one score, and this model gives {model.num_labels}")
        self.encoder = sentence_encoder(loader, model, "scores")
        self._functions = {None: model.activation_fn, "sigmoid": torch.sigmoid, "none": torch.nn.Identity()}
        names = getattr(model.config, "id2label", {})  # A language model that reranks has none for its score.
        return self.encoder.facts(labels=(names.get(0, "LABEL_0"),))

    def prepare(self, form: RerankForm, request: Request) -> Tokenized[RerankForm]:
        if len(form.query) > MAX_QUERY_CHARS:
            raise refusal(f"The query is longer than {MAX_QUERY_CHARS} characters")
        self.encoder.check_repeats(
            [form.query], len(form.documents), "The query's tokens times the number of documents"
        )
        pairs = [(form.query, document) for document in form.documents]
        return Tokenized(form, self.encoder.tokenize(pairs, form).counted_in(request))

    def predict(self, batch: list[Tokenized[RerankForm]], requests: list[Request]) -> list[list[Ranked]]:
        return list(map(self._ranked, batch, self.encoder.run(batch, requests)))

    def _ranked(self, item: Tokenized[RerankForm], logits: np.ndarray) -> list[Ranked]:
        scores = self._functions[item.form.function_to_apply](torch.from_numpy(logits).flatten()).tolist()
        ranked = sorted(enumerate(scores), key=lambda pair: -pair[1])[: item.form.top_k]
        return [{"index": index, "score": score} for index, score in ranked]
