"""Load all of a saved model from its own files alone, and refuse one that was not trained for its task."""

import contextlib
import json
import tempfile
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers

from ts._optimize import Optimizer
from ts._optimize.sharing import share_weights
from ts.context import Context
from workers.hub import ADAPTER_CONFIG
from workers.hub.adapters.loading import apply_adapter, saved_shapes, with_its_labels
from workers.hub.options import HubOptions
from workers.spec import ModelSpec

_NO_LIMIT = 1_000_000  # Tokenizers give a huge length for "unknown".
_DEFAULT_TOKEN_LIMIT = 8192
# What most models call their longest input, and then what MPT and LED do.
_POSITIONS = ("max_position_embeddings", "max_seq_len", "max_encoder_position_embeddings")

# One of these can load as another head with no weight missing, since they share names or tie weights.
_HEADS = (
    "SequenceClassification",
    "TokenClassification",
    "MultipleChoice",
    "QuestionAnswering",
    "MaskedLM",
    "PreTraining",
)


@dataclass(frozen=True)
class Loader:
    spec: ModelSpec
    saved: Path
    folder: Path  # The view of `saved` that the libraries load from.
    device: str
    options: HubOptions
    context: Context
    optimizer: Optimizer

    @property
    def dtype(self) -> str:
        return self.options.dtype or ("float32" if self.device == "cpu" else "auto")

    def pretrained(self, kind: Any, **arguments: Any) -> Any:
        with self.explaining_remote_code():
            trusted = self.options.trust_remote_code
            # A model's own code may live in another repository.
            return kind.from_pretrained(
                self.folder, trust_remote_code=trusted, local_files_only=not trusted, **arguments
            )

    def model(self, kind: Any) -> Any:
        """The model on its device, ready to run."""
        self.read_json("generation_config.json")  # The library takes one that it cannot read for none.
        model, report = self._base(kind, self.dtype)
        # Before any adapter, so that every adapter on this base has the same weights to share.
        share_weights(model, self.context, tensors_named(model, made_up(report)))
        self._complete(model, report)
        return model.to(self.device).eval()

    def check_trained(self, kind: Any, subfolder: str = "") -> set[str]:
        """Check a model that another library loads, and name the weights that its base does not have."""
        model, report = self._base(kind, "auto", subfolder)  # In their saved dtype, weights are only mapped.
        self._complete(model, report, subfolder)
        return made_up(report)

    def arguments(self, dtype: str, subfolder: str = "") -> dict[str, Any]:
        """For `from_pretrained`. An adapter may replace the base's head with one of another size."""
        return {
            "dtype": dtype,
            "ignore_mismatched_sizes": (self.saved / subfolder / ADAPTER_CONFIG).is_file(),
        }

    def tokenizer(self, model: Any) -> Any:
        if model.main_input_name != "input_ids":
            raise ValueError(
                f"{self.spec.task} reads text, and a {type(model).__name__} takes {model.main_input_name}"
            )
        return fit_tokenizer(self.pretrained(transformers.AutoTokenizer), model)

    def read_json(self, name: str) -> Any:
        """An empty object for a file that the model does not have."""
        file = self.folder / name
        try:
            return json.loads(file.read_bytes()) if file.is_file() else {}
        except ValueError as error:
            raise ValueError(f"the model's {name} is not valid JSON: {error}") from None

    @contextlib.contextmanager
    def explaining_remote_code(self) -> Iterator[None]:
        try:
            yield
        except ValueError as error:
            if self.options.trust_remote_code or "trust_remote_code" not in str(error):
                raise
            raise PermissionError(
                "this model needs Python code from its repository, which is not run unless you ask for it. "
                "If you trust it, pass --trust-remote-code, or set config.hub.trust_remote_code = true"
            ) from None

    def _base(self, kind: Any, dtype: str, subfolder: str = "") -> Any:
        """The model without any adapter, and the library's report on its weights."""
        try:
            arguments = self.arguments(dtype, subfolder)
            return self.pretrained(kind, subfolder=subfolder, output_loading_info=True, **arguments)
        except ValueError as error:
            if "for this kind of AutoModel" not in str(error):  # It goes on to list hundreds of classes.
                raise
            family = self.pretrained(transformers.AutoConfig, subfolder=subfolder).model_type
            raise ValueError(f"a {family} model cannot do {self.spec.task}; choose another task") from None

    def _complete(self, model: Any, report: dict[str, Any], subfolder: str = "") -> None:
        apply_adapter(model, folder := self.saved / subfolder)
        check_weights(model, report, self.spec.task, saved_shapes(folder))


def made_up(report: dict[str, Any]) -> set[str]:
    """The weights that the library drew at random, since the checkpoint has none of their name and size."""
    return {*report["missing_keys"], *(name for name, *_ in report["mismatched_keys"])}


def tensors_named(model: Any, names: Collection[str]) -> list[torch.Tensor]:
    return [tensor for name, tensor in model.state_dict(keep_vars=True).items() if name in names]


def fit_tokenizer(tokenizer: Any, model: Any) -> Any:
    """Give the tokenizer the model's real limit, and both a padding token, which decoders lack."""
    if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:  # The library makes one up if it finds none.
        raise ValueError("the model has no tokenizer: save one in its folder with save_pretrained")
    tokenizer.model_max_length = token_limit(model, tokenizer)
    if tokenizer.pad_token is None:
        tokenizer.pad_token = tokenizer.eos_token
    if getattr(config := model.config.get_text_config(), "pad_token_id", None) is None:
        config.pad_token_id = tokenizer.pad_token_id
    return tokenizer


def token_limit(model: Any, tokenizer: Any) -> int:
    config = model.config.get_text_config()
    positions = next(filter(None, (getattr(config, name, None) for name in _POSITIONS)), _NO_LIMIT)
    # RoBERTa and its kin count positions from just past the padding token.
    skipped = getattr(getattr(model.base_model, "embeddings", None), "padding_idx", None)
    positions -= 0 if skipped is None else skipped + 1
    limit: int = min(tokenizer.model_max_length, positions if positions > 0 else _NO_LIMIT)
    return limit if limit < _NO_LIMIT else _DEFAULT_TOKEN_LIMIT


@contextlib.contextmanager
def local_view(saved: Path, options: HubOptions) -> Iterator[Path]:
    """The model's folder without what would send its libraries to the hub, as links if anything must change.

    Given an adapter, they apply it only if peft is installed, stop reporting the base's missing weights, and
    may fetch the base that it names. So they are not shown one, and `apply_adapter` applies it afterwards.
    """
    configs = {}
    for file in saved.rglob("config.json"):
        try:
            config = json.loads(file.read_bytes())
        except (ValueError, OSError):  # The library reports it, if it needs this file.
            continue
        if isinstance(config, dict):
            local = _local_config(config, options)
            if file.parent == saved:
                local = with_its_labels(local, saved)
            if local != config:
                configs[file.relative_to(saved)] = local
    if not configs and not any(saved.rglob(ADAPTER_CONFIG)):
        yield saved
        return
    with tempfile.TemporaryDirectory(prefix="relight-model-") as scratch:
        view = Path(scratch, saved.name)
        for file in saved.absolute().rglob("*"):
            if (file.is_file() or file.is_symlink()) and file.name != ADAPTER_CONFIG:
                name = file.relative_to(saved.absolute())
                (view / name).parent.mkdir(parents=True, exist_ok=True)
                if name in configs:
                    (view / name).write_text(json.dumps(configs[name]))
                else:
                    (view / name).symlink_to(file)
        yield view


def _local_config(config: dict[str, Any], options: HubOptions) -> dict[str, Any]:
    local = {
        name: _local_config(value, options) if isinstance(value, dict) else value
        for name, value in config.items()
        if options.download_kernels or not _names_a_kernel(name, value)
    }
    backbone, is_timms = config.get("backbone"), config.get("use_timm_backbone")
    if isinstance(backbone, str) and not config.get("backbone_config"):
        # To learn what the name means, the library asks the hub, even if the file says that it is timm's.
        if is_timms and (settings := config.get("backbone_kwargs")):
            local["backbone_config"] = {"model_type": "timm_backbone", "backbone": backbone} | settings
        elif is_timms is False and not options.trust_remote_code:
            raise ValueError(
                f"the model's config.json leaves its backbone to {backbone} on the hub; "
                "load the model and save it again, which writes the backbone's settings into that file"
            )
    return local


def _names_a_kernel(name: str, value: Any) -> bool:
    """Flash attention that is not installed is fetched too. Torch's own attention computes the same."""
    return name.lstrip("_") == "attn_implementation" and ("/" in str(value) or "flash" in str(value))


def check_weights(model: Any, report: dict[str, Any], task: str | None, replaced: Collection[str]) -> None:
    """A model is served with all of its checkpoint and nothing else. The libraries only log a difference.

    `report` is from the load of the base. `model` has any adapter by now, and that has `replaced` some.
    """
    saved_as = (model.config.architectures or [""])[0]
    is_backbone = model is model.base_model
    if not is_backbone and any(head in saved_as and head not in type(model).__name__ for head in _HEADS):
        raise ValueError(f"the model has no weights for {task}: its head was trained as {saved_as}")
    modules = dict(model.named_modules())
    # The library makes up whatever is missing, and the answers would be noise. An adapter can bring whole
    # modules, and speech models use the mask's embedding only in training.
    brought = tuple(f"{name}." for name, module in modules.items() if hasattr(module, "modules_to_save"))
    missing = sorted(
        key
        for key in made_up(report).difference(replaced)
        if not key.startswith(brought) and "masked_spec_embed" not in key
    )
    if is_backbone and (pooler := [key for key in missing if key.startswith("pooler.")]):
        # A backbone that was saved under a head has no pooler. Only a picture's features would use it.
        missing = [key for key in missing if key not in pooler]
        if model.main_input_name == "pixel_values":
            model.pooler = None
    if missing:
        raise ValueError(f"the model has no weights for {task}: it lacks {missing[:4]}")
    if dropped := _dropped(model, modules, report["unexpected_keys"]):
        raise ValueError(
            f"the checkpoint has weights that its config.json gives no place, such as {dropped[:4]}; "
            "save the model again with the library that trained it"
        )


def _dropped(model: Any, modules: dict[str, Any], unused: Collection[str]) -> list[str]:
    """The unused weights that would have changed the answer, unlike another task's head or an old buffer.

    They are further layers, and further tensors of a layer, such as a bias, a scale or an adapter's matrices.
    """
    prefix = f"{model.base_model_prefix}."
    # Some language models are saved with further layers that only guess tokens ahead.
    has_spare_layers = getattr(model.config.get_text_config(), "num_nextn_predict_layers", 0)

    def matters(key: str) -> bool:
        spellings = key, key.removeprefix(prefix), prefix + key
        parents = (name[:end] for name in spellings for end, char in enumerate(name) if char == ".")
        owner = modules[max(filter(modules.__contains__, parents), key=len, default="")]
        if isinstance(owner, torch.nn.ModuleList):
            return not has_spare_layers
        # A quantizer takes what it needs of a layer's scales, and batch norms count their training steps.
        is_spare = getattr(model, "is_quantized", False) or key.endswith("num_batches_tracked")
        return "lora_" in key or ".adapters." in key or (hasattr(owner, "weight") and not is_spare)

    return sorted(filter(matters, unused))
