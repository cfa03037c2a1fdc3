"""What counts as a class's label, for the built-in handlers and for hub models."""

from collections.abc import Sequence
from typing import Any


def clean_label(label: Any) -> Any:
    """Without what a file of lines leaves around it. A lone space stays, since an alphabet has one."""
    return label.removeprefix("\ufeff").strip() if isinstance(label, str) and label != " " else label


def check_labels(labels: Sequence[Any], source: str) -> None:
    """Takes the label or None for each of a model's classes, and raises ValueError if one has none."""
    for number, label in enumerate(labels):
        if label in (None, ""):
            classes = f"the model's classes are 0 to {len(labels) - 1}"
            raise ValueError(f"{source} has no label for class {number}, and {classes}")
