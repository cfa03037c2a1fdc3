"""Reranking: a cross-encoder scores each document against a query."""

from typing import Any, NamedTuple

import transformers
from pydantic import AliasChoices, Field, PositiveInt

from ts.context import Context
from workers.hub.inputs import Form, Text, Texts, as_object, parse, refusal
from workers.hub.pooling import read_json
from workers.hub.task import TextTask

MAX_QUERY_CHARS = 10_000  # It is tokenized again for each document.


class _RerankForm(Form):
    query: Text
    documents: Texts = Field(validation_alias=AliasChoices("documents", "texts"))
    top_k: PositiveInt | None = Field(None, validation_alias=AliasChoices("top_k", "top_n"))


class _Pairs(NamedTuple):
    encoded: list[dict[str, list[int]]]
    top_k: int | None


class Reranking(TextTask[_Pairs]):
    def load(self) -> None:
        self.load_text_model(transformers.AutoModelForSequenceClassification)
        config = self.model.config
        if config.num_labels != 1:
            raise ValueError(f"a reranker gives one score, and this model gives {config.num_labels}")
        # Where each generation of sentence-transformers keeps it.
        activation = (
            read_json(self.folder / "config_sentence_transformers.json").get("activation_fn")
            or (getattr(config, "sentence_transformers", None) or {}).get("activation_fn")
            or getattr(config, "sbert_ce_default_activation_function", None)
        )
        self._raw_scores = str(activation).endswith(".Identity")

    def example(self) -> Any:
        return {"query": "Where is Oslo?", "documents": ["Cats purr.", "Oslo is in Norway."]}

    def read(self, row: Any, url_path: str | None) -> _Pairs:
        form = parse(_RerankForm, as_object(row, "query"))
        if len(form.query) > MAX_QUERY_CHARS:
            raise refusal(f"The query is longer than {MAX_QUERY_CHARS} characters")
        return _Pairs(self.encode([form.query] * len(form.documents), form.documents), form.top_k)

    def run(self, inputs: list[_Pairs], context: Context) -> list[Any]:
        logits = self.forward([each.encoded for each in inputs], lambda batch: self.model(**batch).logits)
        answers = []
        for each, rows in zip(inputs, logits, strict=True):
            scores = (rows if self._raw_scores else rows.sigmoid())[:, 0].tolist()
            ranked = sorted(enumerate(scores), key=lambda pair: -pair[1])[: each.top_k]
            answers.append([{"index": index, "score": score} for index, score in ranked])
        return answers
