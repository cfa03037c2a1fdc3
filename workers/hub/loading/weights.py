"""A model is served with all of its checkpoint and nothing else. The libraries only log a difference."""

from collections.abc import Collection
from pathlib import Path
from typing import Any

import torch
from transformers import utils
from transformers.integrations import PeftAdapterMixin

from workers.hub import ADAPTER_CONFIG

# One of these can load as another head with no weight missing, since they share names or tie weights.
_HEADS = ("SequenceClassification", "TokenClassification", "MultipleChoice", "QuestionAnswering", "MaskedLM")
_MERGE = "merge it into the weights with peft's merge_and_unload and save the result"


def apply_adapter(model: Any, folder: Path) -> None:
    """Apply the adapter that is saved in `folder`, if there is one."""
    if not (folder / ADAPTER_CONFIG).is_file():
        if weights := next(folder.glob("adapter_model.*"), None):
            raise ValueError(f"the model has {weights.name}, but no {ADAPTER_CONFIG} to say how it applies")
        return
    if not utils.is_peft_available():
        raise ImportError(f"the model has an adapter ({ADAPTER_CONFIG}): run `pip install peft`, or {_MERGE}")
    # By the class, since wav2vec 2.0 has another method of this name.
    report = PeftAdapterMixin.load_adapter(model, str(folder))
    if astray := sorted({*report.missing_keys, *report.unexpected_keys}):
        raise ValueError(f"the adapter does not fit a {type(model).__name__}, at {astray[:4]}; {_MERGE}")
    if getattr(model.peft_config["default"], "alora_invocation_tokens", None):
        raise ValueError("an adapter that some tokens switch on (aLoRA) needs a handler of your own")


def check_weights(model: Any, report: dict[str, Any], task: str | None) -> None:
    """`report` is from the load of the base, and `model` has any adapter by now."""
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
        for key in report["missing_keys"]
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
