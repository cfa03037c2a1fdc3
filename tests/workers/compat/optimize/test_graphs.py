"""Which graphs are recorded, and at what shapes, on a stand-in for CUDA."""

import pytest
import torch
from torch import nn

from tests.support.cuda_graphs import Card
from ts._optimize import Optimizer, graphs
from ts._optimize.model import GRAPHS, FastModel
from ts._optimize.text import PADDING, TextModel


class Peak(nn.Module):
    def forward(self, x):
        return x / x.abs().max()


def graphed(model, recorder, level="exact", batched=True):
    optimizer = Optimizer(level, "cpu")
    return FastModel(optimizer, model.eval(), recorder=recorder, batched=batched), optimizer


def assert_right(fast, model, sizes, tolerance=1e-5):
    inputs = [torch.randn(size, 4) for size in sizes]
    outputs = [fast(x) for x in inputs]  # All first, since a later replay must not change an earlier output.
    for x, output in zip(inputs, outputs, strict=True):
        torch.testing.assert_close(output, model(x), atol=tolerance, rtol=tolerance)


def test_batches_of_any_size_replay_a_few_graphs():
    fast, optimizer = graphed(model := nn.Linear(4, 2), recorder := Card())
    assert_right(fast, model, [*range(1, 17)] * 3)
    assert sorted(rows for rows, _ in recorder.shapes) == [1, 2, 3, 4, 6, 8, 12, 16]
    assert recorder.replays > 32
    assert optimizer.news()["optimizations"]["inUse"] == [GRAPHS]


@pytest.mark.parametrize(("model", "batched"), [(Peak(), True), (Peak(), False), (nn.Softmax(dim=0), False)])
def test_only_the_batch_of_a_librarys_model_is_padded(model, batched):
    fast, _ = graphed(model, recorder := Card(), batched=batched)
    assert_right(fast, model, [5, 7] * 4)
    assert recorder.shapes == [(7, 4), (5, 4)]


def test_among_many_shapes_few_calls_wait_for_a_recording_and_each_gets_its_graph():
    fast, _ = graphed(model := nn.Linear(4, 2), recorder := Card(), batched=False)
    sizes = [*range(1, graphs.PROMPT_GRAPHS + 10)]
    assert_right(fast, model, [1, *sizes * 2])
    assert len(recorder.shapes) == graphs.PROMPT_GRAPHS
    assert_right(fast, model, sizes * 10)
    assert sorted(rows for rows, _ in recorder.shapes) == sizes


@pytest.mark.parametrize(("fault", "reason"), [("capture", "not permitted"), ("stale", "off by")])
def test_graphs_that_fail_or_differ_are_dropped_with_the_reason(fault, reason, caplog):
    fast, optimizer = graphed(model := nn.Linear(4, 2), Card(fault=fault))
    assert_right(fast, model, [4] * 12)
    assert reason in optimizer.news()["optimizations"]["notInUse"][GRAPHS]
    assert f"Running without {GRAPHS}" in caplog.text


def test_a_bad_input_raises_and_costs_no_graph():
    fast, optimizer = graphed(model := nn.Linear(4, 2), Card())
    assert_right(fast, model, [2] * 3)
    for _ in range(3):
        with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
            fast(torch.ones(5, 9))
    assert optimizer.news()["optimizations"]["inUse"] == [GRAPHS]


def test_memory_is_bounded_and_the_largest_shapes_go_without():
    fast, _ = graphed(model := nn.Linear(4, 2), recorder := Card(budget=1000))
    for size in [1, 2, 4, 64] * 6:
        assert_right(fast, model, [size])
        assert recorder.reserved <= recorder.budget
    assert recorder.shapes.count((64, 2)) == 1 and recorder.reserved > 0


def test_the_number_of_graphs_is_bounded(monkeypatch):
    monkeypatch.setattr(graphs, "MAX_GRAPHS", 2)
    fast, _ = graphed(model := nn.Linear(4, 2), recorder := Card())
    assert_right(fast, model, [1, 2, 3, 4] * 4)
    assert len(recorder.shapes) == 2


def test_an_overflow_drops_half_precision_and_keeps_the_graphs(as_on_a_gpu):
    fast, optimizer = graphed(model := nn.Linear(4, 2), Card(), "fast")
    assert_right(fast, model, [2] * 4, tolerance=0.02)
    assert optimizer.news()["optimizations"]["inUse"] == ["float16", GRAPHS]
    torch.testing.assert_close(fast(huge := torch.full((2, 4), 1e6)), model(huge))
    assert_right(fast, model, [2] * 4)
    report = optimizer.news()["optimizations"]
    assert report["inUse"] == [GRAPHS] and "non-finite" in report["notInUse"]["float16"]


def test_a_failed_capture_keeps_half_precision(as_on_a_gpu):
    fast, optimizer = graphed(model := nn.Linear(4, 2), Card(fault="capture"), "fast")
    assert_right(fast, model, [2] * 6, tolerance=0.02)
    assert optimizer.news()["optimizations"]["inUse"] == ["float16"]


def texts_of(*lengths):
    return [{"input_ids": [n % 99 for n in range(size)], "attention_mask": [1] * size} for size in lengths]


def text_model(step, max_tokens, recorder, left=False):
    optimizer, model = Optimizer("exact", "cpu"), nn.Embedding(100, 3)
    fast = FastModel(optimizer, model, step, batched=True, recorder=recorder)
    (forward := TextModel(optimizer, fast, {"input_ids": 99}, max_tokens, left=left)).settle(texts_of(2, 9))
    return forward, model, optimizer


def masked_sum(model, features, scale=1):
    return scale * (model(features["input_ids"]) * features["attention_mask"][..., None]).sum(dim=1)


def each_alone(step, model, texts):
    return torch.cat([step(model, {name: torch.tensor([text[name]]) for name in text}) for text in texts])


@pytest.mark.parametrize("left", [False, True])
def test_texts_are_padded_to_buckets_and_come_back_in_order(left):
    seen = []

    def step(model, features, scale=1):
        seen.append(features["input_ids"].clone())
        return masked_sum(model, features, scale)

    forward, model, optimizer = text_model(step, 40, recorder := Card(), left)
    texts = texts_of(40, 3, 17, 1, 33, 3, 20)
    for scale in (1, 1, 1, 2, 2, 2):
        torch.testing.assert_close(forward(texts, scale=scale), scale * each_alone(masked_sum, model, texts))
    assert max(ids.shape[1] for ids in seen) == 40 and any((ids == 99).any() for ids in seen)
    assert all((ids[:, -1 if left else 0] != 99).all() for ids in seen)
    assert recorder.replays and optimizer.news()["optimizations"]["notInUse"] == {}


@pytest.mark.parametrize("recorder", [lambda: None, Card])
@pytest.mark.parametrize("unmasked_from", [0, 100, 600])
def test_no_text_is_padded_to_a_width_at_which_the_model_does_not_mask(unmasked_from, recorder):
    def step(model, features):
        if features["input_ids"].shape[1] < unmasked_from:
            return masked_sum(model, features)
        return model(features["input_ids"]).sum(dim=1)

    forward, model, optimizer = text_model(step, 1000, recorder())
    for texts in [texts_of(3, 17, 3, 99, 130, 598, 601, 700), texts_of(5)] * 3:
        torch.testing.assert_close(forward(texts), each_alone(step, model, texts), atol=1e-3, rtol=1e-4)
    assert (PADDING in optimizer.news()["optimizations"]["notInUse"]) == (unmasked_from < 512)
