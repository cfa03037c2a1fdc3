"""Tiny models of transformers on the fast paths, with and without the stand-in's graphs."""

import json
from functools import partialmethod
from importlib import import_module

import pytest
import torch

from tests.support.cuda_graphs import Card
from tests.workers.hub import tiny
from ts._optimize.model import GRAPHS, FastModel
from ts._optimize.text import PADDING

pytestmark = pytest.mark.slow

TEXTS = ["a", "b c d", "e f g h i j k l m n o p q r s t", "u v w"]


@pytest.mark.parametrize("graphs", [False, True])
@pytest.mark.parametrize(
    ("architecture", "settings", "masks"),
    [
        ("BertModel", {}, True),
        ("LlamaModel", {"num_key_value_heads": 2}, True),
        ("FNetModel", {}, False),
        ("ConvBertModel", {"embedding_size": 16}, False),
        ("NystromformerModel", {}, False),
    ],
)
def test_a_text_gets_the_answer_that_it_has_alone(
    tmp_path, monkeypatch, architecture, settings, masks, graphs
):
    transformers = import_module("transformers")
    monkeypatch.setattr(
        FastModel, "__init__", partialmethod(FastModel.__init__, recorder=Card() if graphs else None)
    )
    folder = tiny.save(tmp_path, architecture, **settings)
    served = tiny.Served(tmp_path, "embeddings")
    plain, tokenizer = (
        kind.from_pretrained(folder) for kind in (transformers.AutoModel, transformers.AutoTokenizer)
    )
    with torch.inference_mode():
        states = [plain(**tokenizer(text, return_tensors="pt"))[0][0] for text in TEXTS]
    alone = torch.stack([each.mean(dim=0) for each in states])
    for count in [4, 1, 2] * 3:
        replies = served.send(*({"inputs": text, "normalize": False} for text in TEXTS[:count]))
        found = torch.tensor([json.loads(reply.body) for reply in replies])
        torch.testing.assert_close(found, alone[:count], atol=1e-4, rtol=1e-4)
    paths = served.handler.description.optimizations
    assert (PADDING not in paths["notInUse"]) == masks
    assert not (graphs and masks) or GRAPHS in paths["inUse"]
