"""Embeddings: a vector for each text."""

from typing import Any

import numpy as np
import torch
import transformers

from workers.hub.forms import EmbedForm, Truncation
from workers.hub.inputs import as_object, parse, refusal
from workers.hub.loading import Loader
from workers.hub.text.base import Asked, TextTask, sent_a_list
from workers.hub.text.encoders import PlainEncoder
from workers.hub.text.sentences import load_sentence_model, sentence_encoder, sentence_model_type


class Embeddings(TextTask[Asked[EmbedForm]]):
    def __init__(self, loader: Loader) -> None:
        self._normalizes = False
        width = None
        match sentence_model_type(loader):
            case "SentenceTransformer":
                width = self._load_sentence_model(loader)
            case None | "CrossEncoder":
                two_halves = loader.pretrained(transformers.AutoConfig).model_type in ("t5", "mt5", "umt5")
                kind = transformers.AutoModelForTextEncoding if two_halves else transformers.AutoModel
                self.encoder = PlainEncoder(loader, kind, _mean_of_tokens, vectors=True)
            case other:
                raise ValueError(f"a {other} of sentence-transformers gives no single dense vector")
        with torch.inference_mode():
            sample = self.encoder.tokenize(["width"], Truncation(truncate=True))
            (vectors,) = self._run([sample], loader.context)
        self._width: int = vectors[:, :width].shape[1]

    def prepare(self, row: Any) -> Asked[EmbedForm]:
        values = as_object(row, "inputs")
        form = parse(EmbedForm, values)
        if form.prompt_name is not None and form.prompt_name not in self.encoder.prompt_names:
            raise refusal(f"prompt_name: this model's prompts are {list(self.encoder.prompt_names)}")
        if (form.dimensions or 0) > self._width:
            raise refusal(f"dimensions: this model's vectors have {self._width}")
        return Asked(form, self.encoder.tokenize(form.inputs, form, form.prompt_name), sent_a_list(values))

    def answer(self, prepared: Asked[EmbedForm], output: np.ndarray) -> np.ndarray:
        form = prepared.form
        if self._normalizes and form.normalize is None:
            output = _unit_length(output)
        vectors = output[:, : form.dimensions or self._width]
        shortened = form.dimensions not in (None, self._width)
        if shortened if form.normalize is None else form.normalize:
            vectors = _unit_length(vectors)
        return vectors if prepared.as_list else vectors[0]

    def about(self) -> dict[str, Any]:
        return super().about() | {"dimensions": self._width}

    def most_reply_bytes(self, prepared: Asked[EmbedForm], number_bytes: int) -> int:
        # One more for each vector covers its brackets.
        return len(prepared.tokens.texts) * ((prepared.form.dimensions or self._width) + 1) * number_bytes

    def _load_sentence_model(self, loader: Loader) -> Any:
        """Return the width that the model cuts its vectors to, if it has one."""
        from sentence_transformers import SentenceTransformer
        from sentence_transformers.sentence_transformer.modules import Normalize

        model = load_sentence_model(loader, SentenceTransformer)
        # `answer` takes over this last step, so that a request can ask for the vector without it.
        self._normalizes = type(model[-1]) is Normalize
        if self._normalizes:
            del model[-1]
        width, model.truncate_dim = model.truncate_dim, None  # The library cuts a vector after that step.
        self.encoder = sentence_encoder(loader, model, "sentence_embedding")
        return width


def _mean_of_tokens(model: Any, batch: dict[str, torch.Tensor]) -> torch.Tensor:
    tokens: torch.Tensor = model(**batch)[0].float()
    mask = batch["attention_mask"].unsqueeze(2)
    return (tokens * mask).sum(dim=1) / mask.sum(dim=1).clamp(min=1)


def _unit_length(vectors: np.ndarray) -> np.ndarray:
    lengths: np.ndarray = np.sqrt(np.einsum("ij,ij->i", vectors, vectors))
    unit: np.ndarray = vectors / np.maximum(lengths, 1e-12)[:, None]
    return unit
