"""Embeddings: a vector for each text."""

from typing import Any

import numpy as np
import torch
import transformers

from relight import Request
from workers.description import Facts
from workers.hub.forms import EmbedForm, like, listed
from workers.hub.loader import Loader
from workers.hub.task import HubHandler, refusal
from workers.hub.text.encoders import Encoder, PlainEncoder, Tokenized
from workers.hub.text.sentences import load_sentence_model, sentence_encoder, sentence_model_type


class Embeddings(HubHandler):
    encoder: Encoder

    def build(self, loader: Loader) -> Facts:
        self._normalizes = False
        width = None
        pooling: str | None = "mean"
        match sentence_model_type(loader):
            case "SentenceTransformer":
                width = self._load_sentence_model(loader)
                pooling = _pooling_of(self.encoder.model)
            case None | "CrossEncoder":
                is_t5 = loader.pretrained(transformers.AutoConfig).model_type in ("t5", "mt5", "umt5")
                kind = transformers.AutoModelForTextEncoding if is_t5 else transformers.AutoModel
                self.encoder = PlainEncoder(loader, kind, _mean_of_tokens, vectors=True)
            case other:
                raise ValueError(f"a {other} of sentence-transformers gives no single dense vector")
        form = EmbedForm(inputs="width", truncate=True)
        (vectors,) = self.encoder.run([Tokenized(form, self.encoder.tokenize(["width"], form))], [Request()])
        self._width: int = vectors[:, :width].shape[1]
        return self.encoder.facts(dimensions=self._width, pooling=pooling)

    def prepare(self, form: EmbedForm, request: Request) -> Tokenized[EmbedForm]:
        if form.prompt_name is not None and form.prompt_name not in self.encoder.prompt_names:
            raise refusal(f"prompt_name: this model's prompts are {list(self.encoder.prompt_names)}")
        if (form.dimensions or 0) > self._width:
            raise refusal(f"dimensions: this model's vectors have {self._width}")
        texts = listed(form.inputs)
        # One more number for each vector covers its brackets.
        request.reserve(numbers=len(texts) * ((form.dimensions or self._width) + 1))
        return Tokenized(form, self.encoder.tokenize(texts, form, form.prompt_name).counted_in(request))

    def predict(self, batch: list[Tokenized[EmbedForm]], requests: list[Request]) -> list[np.ndarray]:
        return [
            like(form.inputs, self._vectors(form, output))
            for (form, _), output in zip(batch, self.encoder.run(batch, requests), strict=True)
        ]

    def _vectors(self, form: EmbedForm, output: np.ndarray) -> np.ndarray:
        if self._normalizes and form.normalize is None:
            output = _unit_length(output)
        vectors = output[:, : form.dimensions or self._width]
        shortened = form.dimensions not in (None, self._width)
        if shortened if form.normalize is None else form.normalize:
            vectors = _unit_length(vectors)
        return vectors

    def _load_sentence_model(self, loader: Loader) -> Any:
        """Return the width that the model cuts its vectors to, if it has one."""
        from sentence_transformers import SentenceTransformer
        from sentence_transformers.sentence_transformer.modules import Normalize

        model = load_sentence_model(loader, SentenceTransformer)
        # `_vectors` takes over this last step, so that a request can ask for the vector without it.
        self._normalizes = type(model[-1]) is Normalize
        if self._normalizes:
            del model[-1]
        width, model.truncate_dim = model.truncate_dim, None  # The library cuts a vector after that step.
        self.encoder = sentence_encoder(loader, model, "sentence_embedding")
        return width


def _pooling_of(model: Any) -> str | None:
    """In the words of text-embeddings-inference, where it has one."""
    modes = next((module.pooling_mode for module in model if hasattr(module, "pooling_mode")), ())
    return "+".join([modes] if isinstance(modes, str) else modes).replace("lasttoken", "last_token") or None


def _mean_of_tokens(model: Any, batch: dict[str, torch.Tensor]) -> torch.Tensor:
    tokens: torch.Tensor = model(**batch)[0].float()
    mask = batch["attention_mask"].unsqueeze(2)
    return (tokens * mask).sum(dim=1) / mask.sum(dim=1).clamp(min=1)


def _unit_length(vectors: np.ndarray) -> np.ndarray:
    lengths: np.ndarray = np.sqrt(np.einsum("ij,ij->i", vectors, vectors))
    unit: np.ndarray = vectors / np.maximum(lengths, 1e-12)[:, None]
    return unit
