"""Models of sentence-transformers, which applies their templates, prompts, pooling and layers itself."""

from collections.abc import Sequence
from typing import Any

import torch

from ts._optimize import Optimizer
from ts._optimize.sharing import share_weights
from workers.hub.forms import Truncation
from workers.hub.inputs import refusal
from workers.hub.loading import Loader, fit_tokenizer
from workers.hub.text.encoders import Encoder, OptimizedEncoder, Pair
from workers.hub.text.tokens import Tokens


def sentence_model_type(loader: Loader) -> str | None:
    """The class of sentence-transformers that saved the model, if one did."""
    if not loader.read_json("modules.json"):
        return None
    return str(loader.read_json("config_sentence_transformers.json").get("model_type", "SentenceTransformer"))


def load_sentence_model(loader: Loader, kind: Any) -> Any:
    trusted = loader.options.trust_remote_code
    with loader.explaining_remote_code():
        model = kind(
            str(loader.folder),
            device=loader.device,
            trust_remote_code=trusted,
            local_files_only=not trusted,  # A model's own code may live in another repository.
            model_kwargs={"dtype": loader.dtype},
        ).eval()
    share_weights(model, loader.context)
    # A model that also takes pictures or sound would open any text that looks like a file's address.
    if not set(model.modalities) <= {"text", "message"}:
        raise ValueError("a sentence-transformers model that also takes pictures or sound needs a handler")
    if _starts_with_transformer(model):
        first: dict[str, str] = next(iter(loader.read_json("modules.json")), {})
        loader.check_trained(type(model.transformers_model), subfolder=first.get("path", ""))
        fit_tokenizer(model.tokenizer, model.transformers_model)
    return model


def sentence_encoder(loader: Loader, model: Any, output: str) -> Encoder:
    """`output` is the name of the feature that answers: sentence_embedding, or a cross-encoder's scores."""
    if _starts_with_transformer(model):
        saved = _text_settings(model)
        if saved.get("padding") != "max_length" and not saved.keys() & {"padding_side", "pad_to_multiple_of"}:
            return _InHalves(loader, model, output)
    return _Whole(loader, model, output)


class _InHalves(OptimizedEncoder):
    """The library's `encode` and `predict` tokenize and run in one call, a fixed number of texts at a time.

    We call its two halves apart, so that they can overlap and a pass can hold the texts of many requests.
    """

    def __init__(self, loader: Loader, model: Any, output: str) -> None:
        saved = _text_settings(model)
        self.max_tokens = saved.get("max_length") or model.max_seq_length
        self.prompt_names = list(model.prompts)
        self._truncation = saved.get("truncation") or "longest_first"
        model[0].unpad_inputs = False  # That would join the texts into one row.

        def step(model: Any, batch: dict[str, torch.Tensor], **constants: Any) -> Any:
            return model(batch | constants)[output]

        scores = output == "scores"
        super().__init__(loader, model, model.tokenizer, step, pairs=scores, vectors=not scores)

    def features(self, texts: Sequence[str | Pair], truncate: bool, prompt_name: str | None) -> Any:
        sizing = {"padding": False, "truncation": truncate and self._truncation}
        settings = {"text": sizing, "common": sizing | {"return_tensors": None}, "chat_template": sizing}
        return self.model.preprocess(
            texts, prompt=_prompt(self.model, prompt_name), processing_kwargs=settings
        )


class _Whole(Encoder):
    """Any other model, such as a static or a routed one, or one that pads in its own way."""

    def __init__(self, loader: Loader, model: Any, output: str) -> None:
        Optimizer.of(loader.context).prepare_device()
        self.model = model
        self.max_tokens = int(min(model.max_seq_length or 2**31, 2**31))  # A static model's is infinite.
        self.prompt_names = list(model.prompts)
        self._output = output
        self.forward = self._forward

    def tokenize(
        self, texts: Sequence[str | Pair], form: Truncation, prompt_name: str | None = None
    ) -> Tokens:
        if form.truncation_direction == "left":
            raise refusal("truncation_direction: this model cuts a text only as its own files say")
        lengths = [self._length(text, prompt_name) for text in texts]
        if not form.truncate and max(lengths) >= self.max_tokens:
            raise refusal(
                f"A text fills this model's {self.max_tokens} tokens; shorten it, or set truncate to true"
            )
        return Tokens([{"text": text} for text in texts], lengths, (("prompt_name", prompt_name),))

    def _length(self, text: str | Pair, prompt_name: str | None) -> int:
        features = self.model.preprocess([text], prompt=_prompt(self.model, prompt_name))
        if "attention_mask" in features:
            return int(features["attention_mask"].sum())
        return int(features["input_ids"].numel()) if "input_ids" in features else 0

    def _forward(self, texts: list[dict[str, Any]], prompt_name: str | None) -> torch.Tensor:
        inputs = [each["text"] for each in texts]
        settings = {"prompt_name": prompt_name, "convert_to_tensor": True, "show_progress_bar": False}
        if self._output == "scores":
            rows = self.model.predict(inputs, activation_fn=torch.nn.Identity(), **settings)
        else:
            rows = self.model.encode(inputs, **settings)
        return torch.as_tensor(rows).float().cpu()


def _starts_with_transformer(model: Any) -> bool:
    from sentence_transformers.base.modules import Transformer

    return type(model[0]) is Transformer


def _text_settings(model: Any) -> dict[str, Any]:
    saved = model[0].processing_kwargs or {}
    return {**saved.get("text", {}), **saved.get("common", {}), **saved.get("chat_template", {})}


def _prompt(model: Any, name: str | None) -> str | None:
    prompt: str | None = model.prompts.get(name or model.default_prompt_name)
    return prompt
