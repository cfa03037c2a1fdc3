"""`index_to_name.json` reads like a clean file, and a built-in classifier needs a label for each class."""

import json

import pytest
import torch

from ts.torch_handler.image_classifier import ImageClassifier
from ts.torch_handler.text_classifier import TextClassifier
from ts.utils.util import load_label_mapping

THREE_CLASSES = """
    class Net(nn.Module):
        def forward(self, inputs, offsets=None):
            return torch.zeros(len(inputs), 3)
"""


@pytest.fixture
def labels(tmp_path):
    torch.save({"a": 0}, tmp_path / "source_vocab.pt")

    def labels(value):
        (file := tmp_path / "index_to_name.json").write_text(json.dumps(value))
        return file

    return labels


@pytest.mark.parametrize(
    "written",
    [
        ["\ufeffcat\r", "sea lion \r", "\r", ""],
        {"0": " cat", "1": ["n02", "sea lion\n"]},
        {"object_type_names": ["cat\t", "\N{NO-BREAK SPACE}sea lion", ""]},
    ],
)
def test_labels_lose_what_stands_around_them(labels, written):
    assert load_label_mapping(labels(written)) == {"0": "cat", "1": "sea lion"}


def test_an_alphabet_keeps_its_blank_and_its_space(labels):
    assert load_label_mapping(labels(["", "a", " "])) == {"0": "", "1": "a", "2": " "}


@pytest.mark.parametrize("handler", [ImageClassifier, TextClassifier])
@pytest.mark.parametrize(
    ("written", "number"), [(["a", "b"], 2), (["a", "\r", "c"], 1), ({"1": "a", "2": "b", "3": "c"}, 0)]
)
def test_a_class_with_no_label_fails_the_load(load, labels, handler, written, number):
    labels(written)
    with pytest.raises(ValueError, match=f"no label for class {number}, and the model's classes are 0 to 2"):
        load(handler, THREE_CLASSES)


def test_a_subclass_that_reads_the_scores_itself_may_have_fewer_labels(load, labels):
    class First(ImageClassifier):
        def postprocess(self, data):
            return super().postprocess(data[:, :1])

    labels(["a"])
    handler, _ = load(First, THREE_CLASSES)
    assert handler.postprocess(torch.zeros(1, 3)) == [{"a": 1}]
