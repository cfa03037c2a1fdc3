"""From a classifier's logits to `{label: score}`, best first."""

import json
from typing import Any

import torch

from ts._labels import check_labels, clean_label
from workers.hub.forms import Function, LabelsForm

Scores = dict[str, float]


def clean_labels(config: Any) -> tuple[str, ...]:
    """Take the spaces off a model's labels, and return them. Raises ValueError if a class has none."""
    config.id2label = {number: clean_label(name) for number, name in config.id2label.items()}
    config.label2id = {clean_label(name): number for name, number in (config.label2id or {}).items()}
    names = tuple(map(config.id2label.get, range(config.num_labels)))
    check_labels(names, "id2label in config.json")
    return names


class Labels:
    def __init__(self, config: Any, top_k: int) -> None:
        self.names = clean_labels(config)
        self._top_k = top_k
        self._function: Function = "softmax"
        if config.problem_type == "regression":
            self._function = "none"
        elif config.problem_type == "multi_label_classification" or config.num_labels == 1:
            self._function = "sigmoid"
        # A score with its punctuation takes under 30 bytes.
        self._entry_bytes = max(len(json.dumps(name)) for name in self.names) + 30

    def __call__(self, logits: torch.Tensor, form: LabelsForm) -> list[Scores]:
        function = form.function_to_apply or self._function
        scores = {"softmax": logits.softmax(dim=1), "sigmoid": logits.sigmoid(), "none": logits}[function]
        best, classes = scores.topk(self._count(form))
        rows: list[Scores] = [{} for _ in logits]
        for row, numbers, values in zip(rows, classes.tolist(), best.tolist(), strict=True):
            for number, value in zip(numbers, values, strict=True):
                row.setdefault(self.names[number], value)  # ImageNet has two classes called "crane".
        return rows

    def most_bytes(self, form: LabelsForm) -> int:
        return self._count(form) * self._entry_bytes

    def _count(self, form: LabelsForm) -> int:
        return min(form.top_k or self._top_k, len(self.names))
