"""Models of sentence-transformers, which applies their templates, prompts, pooling and layers itself."""

import copy
import posixpath
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch

from ts._optimize.sharing import share_weights
from workers.hub import ADAPTER_CONFIG
from workers.hub.forms import Truncation
from workers.hub.loader import Loader, apply_adapter, fit_tokenizer
from workers.hub.task import in_groups, refusal, too_long
from workers.hub.text.encoders import Encoder, OptimizedEncoder, Pair, Tokens

_ROUTER_CONFIGS = ("router_config.json", "config.json")  # The second is its older name.


def sentence_model_type(loader: Loader) -> str | None:
    """The class of sentence-transformers that saved the model, if one did."""
    if not loader.read_json("modules.json"):
        return None
    return str(loader.read_json("config_sentence_transformers.json").get("model_type", "SentenceTransformer"))


def load_sentence_model(loader: Loader, kind: Any) -> Any:
    trusted = loader.options.trust_remote_code
    if (loader.saved / ADAPTER_CONFIG).is_file() and not (loader.saved / "config.json").is_file():
        raise ValueError("the model is only an adapter: put its base's config.json and weights beside it")
    with loader.explaining_remote_code():
        model = kind(
            str(loader.folder),
            device=loader.device,
            trust_remote_code=trusted,
            local_files_only=not trusted,  # A model's own code may live in another repository.
            model_kwargs={"dtype": loader.dtype},
        )
    # A model that also takes pictures or sound would open any text that looks like a file's address.
    if not set(model.modalities) <= {"text", "message"}:
        raise ValueError("a sentence-transformers model that also takes pictures or sound needs a handler")
    folders = [each["path"] for each in loader.read_json("modules.json")] or [""]
    for folder, inner in dict(_transformers_models(loader, model, folders)).items():
        loader.check_trained(type(inner), folder)
        apply_adapter(inner, loader.saved / folder)
    share_weights(model, loader.context)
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

        def step(model: Any, batch: dict[str, torch.Tensor], **constants: Any) -> Any:
            return model(batch | constants)[output]

        scores = output == "scores"
        super().__init__(loader, model, model.tokenizer, step, pairs=scores, vectors=not scores)

    def features(self, texts: Sequence[str | Pair], truncate: bool, prompt_name: str | None) -> Any:
        settings = _unpadded(truncate and self._truncation)
        return self.model.preprocess(
            texts, prompt=_prompt(self.model, prompt_name), processing_kwargs=settings
        )


class _LibraryEncoder(Encoder):
    """Any other model, such as a static or a routed one, or one that pads in its own way."""

    def __init__(self, loader: Loader, model: Any, output: str) -> None:
        self.model = model
        self.max_tokens = int(min(model.max_seq_length or 2**31, 2**31))  # A static model's is infinite.
        self.prompt_names = list(model.prompts)
        self._options = loader.options
        self._output = output
        self._uncut = _without_saved_truncation(model)
        self.forward = self._forward

    def tokenize(
        self, texts: Sequence[str | Pair], form: Truncation, prompt_name: str | None = None
    ) -> Tokens:
        if form.truncation_direction == "left":
            raise refusal("truncation_direction: this model cuts a text only as its own files say")
        prompt = _prompt(self.model, prompt_name)
        rows, lengths, truncated = [], [], False
        for text in texts:
            features = self.model.preprocess([text], prompt=prompt)
            kept = _count(features)
            whole = _count(self._uncut.preprocess([text], prompt=prompt, processing_kwargs=_unpadded(False)))
            if whole > kept and not form.may_truncate(self._options):
                raise too_long("A text", whole, kept)
            truncated |= whole > kept
            width = features["attention_mask"].shape[1] if "attention_mask" in features else None
            rows.append({"text": text, "width": width})
            lengths.append(kept)
        return Tokens(rows, lengths, (("prompt_name", prompt_name),), truncated)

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
