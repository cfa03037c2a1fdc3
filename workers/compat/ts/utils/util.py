"""Small helpers that most handlers import. Nothing here needs torch."""

import inspect
import json
import logging
import re
from collections.abc import Mapping, Sequence
from os import PathLike
from pathlib import Path
from types import ModuleType
from typing import Any

from ts._labels import clean_label

logger = logging.getLogger(__name__)

StrPath = str | PathLike[str]

# An HTML tag, or an entity by name or by number.
CLEANUP_REGEX = re.compile(r"<[^>\n]*>|&(?:[a-z0-9]+|#\d{1,6}|#x[0-9a-f]{1,6});")


class PredictionException(Exception):
    """Fails the batch. Its clients get `error_code` as the status, and `message`."""

    def __init__(self, message: str, error_code: int = 500) -> None:
        super().__init__(message)
        self.message = message
        self.error_code = error_code

    def __str__(self) -> str:
        return f"{self.message} : {self.error_code}"


def list_classes_from_module(module: ModuleType, parent_class: type | None = None) -> list[type]:
    """The classes that the module defines, as opposed to those that it imports."""
    return [
        found
        for _, found in inspect.getmembers(module, inspect.isclass)
        if found.__module__ == module.__name__ and issubclass(found, parent_class or object)
    ]


def check_valid_pt2_backend(backend: str) -> bool:
    """Whether `torch.compile` has a backend of this name here."""
    import torch

    known = backend in torch.compiler.list_backends(exclude_tags=())
    if not known:
        logger.warning("torch.compile has no backend named %r", backend)
    return known


def load_label_mapping(mapping_file_path: StrPath) -> dict[str, Any] | None:
    """Read an `index_to_name.json` as `{"0": label, ...}`, or None when there is no such file."""
    path = Path(mapping_file_path)
    if not path.is_file():
        return None
    try:
        labels = json.loads(path.read_bytes())  # Given bytes, json copes with a BOM and with UTF-16.
    except ValueError as error:
        raise ValueError(f"{path.name} is not valid JSON in UTF-8: {error}") from None
    if isinstance(labels, dict) and isinstance(labels.get("object_type_names"), list):
        labels = labels["object_type_names"]
    if isinstance(labels, list):
        while labels and clean_label(labels[-1]) == "":  # The empty rows that ended a file of lines.
            labels.pop()
        labels = {str(index): label for index, label in enumerate(labels)}
    if not isinstance(labels, dict):
        raise ValueError(f'{path.name} must map class numbers to labels, as in {{"0": "cat", "1": "dog"}}')
    for key, label in labels.items():
        if label is None:
            raise ValueError(f"{path.name} has no label for class {key}, only null")
    # ImageNet's well-known file gives each class as [WordNet id, name].
    return {
        key.strip(): clean_label(label[-1] if isinstance(label, list) and label else label)
        for key, label in labels.items()
    }


def map_class_to_label(
    probs: Sequence[Sequence[Any]],
    mapping: Mapping[str, Any] | None = None,
    lbl_classes: Sequence[Sequence[Any]] | None = None,
) -> list[dict[Any, Any]]:
    """One `{label: value}` for each row. `lbl_classes` gives each value's class; by default, its position.

    Classes may share a label, as ImageNet's two cranes do. The label then has the highest of their values.
    """
    if mapping is not None and not isinstance(mapping, Mapping):
        raise TypeError(f"The label mapping must be a dict, not {type(mapping).__name__}")
    classes = [range(len(row)) for row in probs] if lbl_classes is None else lbl_classes
    results = []
    for numbers, row in zip(classes, probs, strict=False):
        best: dict[Any, Any] = {}
        for number, value in zip(numbers, row, strict=False):
            label = _label(number, mapping)
            best[label] = max(best[label], value) if label in best else value
        results.append(best)
    return results


def _label(number: Any, mapping: Mapping[str, Any] | None) -> Any:
    key = str(number)
    if mapping is None:
        return key
    if key not in mapping:
        raise KeyError(f"The model predicted class {key}, which is not among its {len(mapping)} labels")
    return mapping[key]


def get_yaml_config(yaml_file_path: StrPath) -> dict[str, Any]:
    import yaml

    with open(yaml_file_path, "rb") as file:  # Given bytes, PyYAML copes with a BOM and with UTF-16.
        return yaml.safe_load(file) or {}
