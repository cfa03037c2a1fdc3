"""A hub model's labels read like those of a clean file, and each class must have one."""

import pytest

from tests.workers.hub import tiny
from tests.workers.hub.tiny import Served

pytestmark = pytest.mark.slow

TASKS = {
    "text-classification": ("BertForSequenceClassification", {}),
    "zero-shot-classification": ("BertForSequenceClassification", {"candidate_labels": ["x", "y"]}),
    "token-classification": ("BertForTokenClassification", {}),
}


def served(folder, task, names):
    tiny.save(folder, TASKS[task][0])
    numbers = {name: number for number, name in names.items()}
    tiny.change_json(folder / "config.json", id2label=names, label2id=numbers)
    return Served(folder, task)


@pytest.mark.parametrize("task", TASKS)
def test_labels_lose_what_stands_around_them(tmp_path, task):
    clean = served(tmp_path / "clean", task, {0: "O", 1: "entailment"})
    spaced = served(tmp_path / "spaced", task, {0: "\ufeffO\r", 1: " entailment\n"})
    body = {"inputs": "a b c d e f"} | TASKS[task][1]
    assert spaced(body) == clean(body)


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize("names", [{1: "entailment", 2: "O"}, {0: "\n", 1: "entailment"}])
def test_a_class_with_no_label_fails_the_load(tmp_path, task, names):
    with pytest.raises(RuntimeError, match=r"id2label in config\.json has no label for class 0"):
        served(tmp_path, task, names)
