"""Have peft put an adapter's layers into a model, all of them or none."""

import contextlib
import dataclasses
import json
import logging
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from transformers import utils

from workers.hub import ADAPTER_CONFIG
from workers.hub.adapters.folders import ADAPTER_WEIGHTS, check_adapter

Shapes = dict[str, torch.Size]

_WRAPPING = re.compile(r"^base_model\.model\.|\.base_layer|\.token_adapter")  # peft adds these to a name.
# The last layer of a head, which has a row for each label. DETR's has one more, for no object.
_LAST_LAYER = re.compile(r"(.*\.)?(classifier(\.\d+)?|score|(classifier|\w+_head)\.out_proj|fc|head)\.weight")
_LAST_LAYER_OF_DETR = "class_labels_classifier.weight"
_ABOUT_LABELS = ("id2label", "label2id", "label_names", "label_descriptions", "problem_type")


def has_adapter(folder: Path) -> bool:
    """Raises if the folder has only a part of one, or peft is missing."""
    if not (folder / ADAPTER_CONFIG).is_file():
        if weights := next(folder.glob("adapter_model.*"), None):
            raise ValueError(f"the model has {weights.name}, but no {ADAPTER_CONFIG} to say how it applies")
        return False
    if not any((folder / name).is_file() for name in ADAPTER_WEIGHTS):  # peft would look for them on the hub.
        raise ValueError(f"the model has {ADAPTER_CONFIG}, but no {ADAPTER_WEIGHTS[0]}")
    if not utils.is_peft_available():
        raise ImportError(f"the model has an adapter ({ADAPTER_CONFIG}): run `pip install peft`")
    return True


def saved_shapes(folder: Path) -> Shapes:
    """Those of an adapter's weights. One that replaces a weight of the base has that weight's name."""
    if not has_adapter(folder):
        return {}
    import peft

    weights = peft.load_peft_weights(str(folder), device="cpu")
    return {_WRAPPING.sub("", name): tensor.shape for name, tensor in weights.items()}


def read_settings(folder: Path) -> Any:
    """peft only warns of a setting that it does not know, and would then compute something else."""
    import peft

    check_adapter(saved := json.loads((folder / ADAPTER_CONFIG).read_bytes()), "The model")
    if (kind := peft.PEFT_TYPE_TO_CONFIG_MAPPING.get(saved["peft_type"])) is None:
        unknown = [saved["peft_type"]]
    else:
        known = {field.name for field in dataclasses.fields(kind)}
        unknown = [name for name, value in saved.items() if value and name not in known]
    if unknown:
        raise ValueError(
            f"the adapter uses {', '.join(unknown)}, which peft {peft.__version__} does not know"
        )
    settings = peft.PeftConfig.from_pretrained(str(folder))
    settings.inference_mode, settings.base_model_name_or_path = True, None
    return settings


def with_its_labels(config: dict[str, Any], folder: Path) -> dict[str, Any]:
    """The base's config.json, with as many labels as the adapter's head has. peft does not save that."""
    shapes = saved_shapes(folder)
    counts = [shape[0] for name, shape in shapes.items() if _LAST_LAYER.fullmatch(name) and len(shape) == 2]
    counts += [shapes[_LAST_LAYER_OF_DETR][0] - 1] if _LAST_LAYER_OF_DETR in shapes else []
    setting = "num_classes" if "num_classes" in config else "num_labels"  # The first is timm's.
    if len(counts) != 1 or counts[0] == (len(config.get("id2label") or ()) or config.get(setting, 2)):
        return config
    return {key: value for key, value in config.items() if key not in _ABOUT_LABELS} | {setting: counts[0]}


def apply_adapter(model: Any, folder: Path) -> Any:
    """Apply the adapter that is saved in `folder`, if there is one. Returns what can `unload` it again."""
    if not has_adapter(folder):
        return None
    import peft

    settings = read_settings(folder)
    _fit_vocabulary(model, saved_shapes(folder))
    if model is model.base_model:
        settings.task_type = None  # Its task's class would look for a head.
    try:
        tuned = peft.get_peft_model(model, settings)
        report = tuned.load_adapter(
            str(folder),
            "default",
            torch_device="cpu",
            key_mapping=_renaming(model),
            strict_adapter_check="ignore",
        )
    except (KeyError, RuntimeError, ValueError) as error:
        cause = " ".join(" ".join(str(error).splitlines()[:2]).split())  # It goes on to list every layer.
        raise _misfit(model, cause) from None
    if astray := sorted({*report.missing_keys, *report.unexpected_keys}):
        raise _misfit(model, f"only one of them has {_WRAPPING.sub('', astray[0])}")
    return tuned


@contextlib.contextmanager
def without_load_reports() -> Iterator[None]:
    """The library would warn that the base has no head. We check that the adapter brings one."""

    def is_other(record: logging.LogRecord) -> bool:
        return "LOAD REPORT" not in str(record.msg)

    (logger := logging.getLogger("transformers.modeling_utils")).addFilter(is_other)
    try:
        yield
    finally:
        logger.removeFilter(is_other)


def _fit_vocabulary(model: Any, shapes: Shapes) -> None:
    """An adapter that was trained with another number of tokens brings all of their embeddings."""
    layers = [name for name, module in model.named_modules() if isinstance(module, torch.nn.Embedding)]
    if not any(f"{name}.weight" in shapes for name in layers):
        return
    parameters = list(model.named_parameters(remove_duplicate=False))

    def saved_rows(layer: Any) -> int | None:
        return next(
            (shapes[name][0] for name, each in parameters if each is layer.weight and name in shapes), None
        )

    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    if (rows := saved_rows(embedding)) and rows != len(embedding.weight):
        if head is not None and rows > len(head.weight) and not saved_rows(head):
            raise _misfit(model, "it has embeddings for its new tokens, but no output layer for them")
        model.resize_token_embeddings(rows, mean_resizing=False)


def _renaming(model: Any) -> dict[str, str]:
    """A backbone's weights have a prefix under a head, and an adapter may have been trained either way."""
    backbone = model.base_model_prefix
    if model is model.base_model:
        by_head = {} if hasattr(model, backbone) else {rf"^{backbone}\.": ""}
    else:
        parts = dict(model.base_model.named_children()).keys() - dict(model.named_children()).keys()
        by_head = {rf"^{part}\.": f"{backbone}.{part}." for part in parts}
    return getattr(model, "_checkpoint_conversion_mapping", {}) | by_head


def _misfit(model: Any, cause: str) -> ValueError:
    return ValueError(
        f"the adapter does not fit a {type(model).__name__}: {cause[:400].rstrip('.')}. Check the task that "
        "it was trained for, and the base that it was trained on, which config.hub.base can name"
    )
