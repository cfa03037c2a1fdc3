"""Models of sentence-transformers, which applies their templates, prompts, pooling and layers itself."""

import copy
import functools
import posixpath
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch

from ts._optimize.sharing import share_weights
from workers.hub import ADAPTER_CONFIG
from workers.hub.adapters.loading import apply_adapter
from workers.hub.forms import Truncation
from workers.hub.loader import Loader, fit_tokenizer, tensors_named
from workers.hub.task import in_groups, refusal, too_long
from workers.hub.text.encoders import Encoder, OptimizedEncoder, Tokens
from workers.hub.text.lengths import Input, counter, shortener
from workers.hub.text.windows import read_tokens

_ROUTER_CONFIGS = ("router_config.json", "config.json")  # The second is its older name.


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
            model_kwargs=loader.arguments(loader.dtype),
        )
    # A model that also takes pictures or sound would open any text that looks like a file's address.
    if not set(model.modalities) <= {"text", "message"}:
        raise ValueError("a sentence-transformers model that also takes pictures or sound needs a handler")
    folders = [each["path"] for each in loader.read_json("modules.json")] or [""]
    parts, made_up = dict(_transformers_models(loader, model, folders)), []
    for folder, inner in parts.items():
        made_up += tensors_named(inner, loader.check_trained(type(inner), folder))
    share_weights(model, loader.context, made_up)
    for folder, inner in parts.items():
        apply_adapter(inner, loader.saved / folder)
    if _starts_with_transformer(model):
        fit_tokenizer(model.tokenizer, model.transformers_model)
    return model.eval()


def _transformers_models(loader: Loader, modules: Any, folders: Iterable[str]) -> Iterator[tuple[str, Any]]:
    """Each model of transformers among the modules, with the folder that it was saved in."""
    from sentence_transformers.base.modules import Router, Transformer

    for module, folder in zip(modules, folders, strict=False):
        if type(module) is Transformer:
            yield folder, module.auto_model
        elif isinstance(module, Router):
            saved = (loader.read_json(posixpath.join(folder, name)) for name in _ROUTER_CONFIGS)
            for route, names in next(filter(None, saved))["structure"].items():
                inside = [posixpath.join(folder, name) for name in names]
                yield from _transformers_models(loader, module.sub_modules[route], inside)
        elif (loader.saved / folder / ADAPTER_CONFIG).is_file() and hasattr(module, "auto_model"):
            apply_adapter(module.auto_model, loader.saved / folder)  # A module of the model's own code.


def sentence_encoder(loader: Loader, model: Any, output: str) -> Encoder:
    """`output` is the name of the feature that answers: sentence_embedding, or a cross-encoder's scores."""
    from sentence_transformers.sentence_transformer.modules import StaticEmbedding

    if type(model[0]) is StaticEmbedding:
        return _StaticEncoder(loader, model, output)
    if _starts_with_transformer(model):
        saved = _text_settings(model)
        if saved.get("padding") != "max_length" and not saved.keys() & {"padding_side", "pad_to_multiple_of"}:
            return _TwoStepEncoder(loader, model, output)
    return _LibraryEncoder(loader, model, output)


class _TwoStepEncoder(OptimizedEncoder):
    """The library's `encode` and `predict` tokenize and run in one call, a fixed number of texts at a time.

    We take those steps separately, so that they can overlap and a pass can hold the texts of many requests.
    """

    def __init__(self, loader: Loader, model: Any, output: str) -> None:
        saved = _text_settings(model)
        self.max_tokens = saved.get("max_length") or model.max_seq_length
        self.prompt_names = list(model.prompts)
        self._truncation = saved.get("truncation") or "longest_first"
        model[0].unpad_inputs = False  # That would join the texts into one row.
        # An engine is made for one set of constants, so those that change nothing are left out.
        self._reads_prompt_length = not all(map(_ignores_prompt_length, model))
        scores, step = output == "scores", functools.partial(_feature, output)
        super().__init__(loader, model, model.tokenizer, step, pairs=scores, vectors=not scores)

    def prompt(self, name: str | None) -> str | None:
        return _prompt(self.model, name)

    def features(self, texts: list[Input], truncation: bool, prompt: str | None) -> Any:
        settings = _unpadded(truncation and self._truncation)
        features = self.model.preprocess(texts, prompt=prompt, processing_kwargs=settings)
        if not self._reads_prompt_length:
            features.pop("prompt_length", None)
        return features


def _feature(name: str, model: Any, batch: dict[str, torch.Tensor], **constants: Any) -> Any:
    return model(batch | constants)[name]


def _ignores_prompt_length(module: Any) -> bool:
    is_the_librarys = type(module).__module__.startswith("sentence_transformers.")
    return is_the_librarys and getattr(module, "include_prompt", True)


class _LibraryEncoder(Encoder):
    """Any other model, such as a routed one, or one that pads in its own way."""

    def __init__(self, loader: Loader, model: Any, output: str) -> None:
        self.model = model
        self.max_tokens = int(min(model.max_seq_length or 2**31, 2**31))  # A static model's is infinite.
        self.prompt_names = list(model.prompts)
        self._options = loader.options
        self._output = output
        self._uncut = _without_saved_truncation(model)
        self._cut_side = getattr(getattr(model[0], "tokenizer", None), "truncation_side", "right")
        self.count = self._count_whole
        if _starts_with_transformer(model):  # A reranker's template may not take one text alone.
            self.count = counter(model.tokenizer)
            self.max_tokens = _text_settings(model).get("max_length") or self.max_tokens
        self.forward = self._forward

    def tokenize(self, texts: Sequence[Input], form: Truncation, prompt_name: str | None = None) -> Tokens:
        if form.truncation_direction == "left":
            raise refusal("truncation_direction: this model cuts a text only as its own files say")
        prompt = _prompt(self.model, prompt_name)
        shortened = shortener(self.count, self.max_tokens, self._cut_side, prompt)
        rows, lengths, truncated = [], [], False
        for text in texts:
            part = shortened(text)
            row, kept, whole = self._read(part, prompt)
            if whole > kept or part != text:
                if not form.may_truncate(self._options):
                    raise too_long("A text", whole if part == text else None, kept)
                truncated = True
            rows.append(row)
            lengths.append(kept)
        return Tokens(rows, lengths, (("prompt_name", prompt_name),), truncated)

    def _read(self, text: Any, prompt: str | None) -> tuple[dict[str, Any], int, int]:
        """What `forward` takes for the text, the tokens that the model keeps of it, and all that it has."""
        features = self.model.preprocess([text], prompt=prompt)
        width = features["attention_mask"].shape[1] if "attention_mask" in features else None
        return {"text": text, "width": width}, _count(features), self._count_whole(text, prompt)

    def _count_whole(self, text: Input, prompt: str | None = None) -> int:
        return _count(self._uncut.preprocess([text], prompt=prompt, processing_kwargs=_unpadded(False)))

    def _forward(self, texts: list[dict[str, Any]], prompt_name: str | None) -> torch.Tensor:
        """Only texts of one width run together, since nothing shows that such a model ignores padding."""
        rows = in_groups(texts, lambda text: text["width"], lambda group: list(self._run(group, prompt_name)))
        return torch.stack(rows)

    def _run(self, texts: list[dict[str, Any]], prompt_name: str | None) -> torch.Tensor:
        inputs = [each["text"] for each in texts]
        settings = {"prompt_name": prompt_name, "convert_to_tensor": True, "show_progress_bar": False}
        if self._output == "scores":
            rows = self.model.predict(inputs, activation_fn=torch.nn.Identity(), **settings)
        else:
            rows = self.model.encode(inputs, **settings)
        return torch.as_tensor(rows).float().cpu()


class _StaticEncoder(_LibraryEncoder):
    """A static model takes a text of any length, which the library would tokenize in one piece."""

    def __init__(self, loader: Loader, model: Any, output: str) -> None:
        super().__init__(loader, model, output)
        if saved := model.tokenizer.truncation:
            self.max_tokens, self._cut_side = saved["max_length"], saved["direction"]

    def _read(self, text: Any, prompt: str | None) -> tuple[dict[str, Any], int, int]:
        encode = functools.partial(self._uncut.tokenizer.encode, add_special_tokens=False)
        ids = read_tokens(encode, (prompt or "") + text)["id"]
        kept = ids[: self.max_tokens] if self._cut_side == "right" else ids[-self.max_tokens :]
        return {"input_ids": kept.copy()}, len(kept), len(ids)

    def _forward(self, texts: list[dict[str, Any]], prompt_name: str | None) -> torch.Tensor:
        rows = [text["input_ids"] for text in texts]
        features = {"input_ids": np.concatenate(rows), "offsets": np.cumsum([0, *map(len, rows[:-1])])}
        tensors = {name: torch.tensor(value).long().to(self.model.device) for name, value in features.items()}
        vectors: torch.Tensor = self.model(tensors)[self._output]
        return vectors.float().cpu()


def _unpadded(truncation: bool | str) -> dict[str, Any]:
    sizing = {"padding": False, "truncation": truncation}
    return {"text": sizing, "common": sizing | {"return_tensors": None}, "chat_template": sizing}


def _count(features: dict[str, Any]) -> int:
    """The tokens of one text, without its padding."""
    if "attention_mask" in features:
        return int(torch.as_tensor(features["attention_mask"]).sum())
    return torch.as_tensor(features.get("input_ids", [])).numel()


def _without_saved_truncation(model: Any) -> Any:
    """What can tokenize a text whole. A static model's tokenizer cuts as its file says, whatever is asked."""
    if not getattr(getattr(model[0], "tokenizer", None), "truncation", None):
        return model
    first = copy.copy(model[0])
    first.tokenizer = copy.deepcopy(first.tokenizer)
    first.tokenizer.no_truncation()
    return first


def _starts_with_transformer(model: Any) -> bool:
    from sentence_transformers.base.modules import Transformer

    return type(model[0]) is Transformer


def _text_settings(model: Any) -> dict[str, Any]:
    saved = model[0].processing_kwargs or {}
    return {**saved.get("text", {}), **saved.get("common", {}), **saved.get("chat_template", {})}


def _prompt(model: Any, name: str | None) -> str | None:
    prompt: str | None = model.prompts.get(name or model.default_prompt_name)
    return prompt
