"""Everything about graphs but CUDA's own calls, with a recorder that has a graph's limits on a CPU."""

import pytest
import torch
from torch import nn
from torch.utils._pytree import tree_leaves

from ts._optimize import Optimizer, graphs
from ts._optimize.cuda import Recording
from ts._optimize.model import GRAPHS
from ts._optimize.text import TextModel


class Recorder:
    """A replay sees only the tensors that were recorded with, and overwrites the last output."""

    def __init__(self, budget=10**9, fault=None):
        self.budget, self.fault = budget, fault
        self.shapes, self.held, self.replays = [], 0, 0

    def record(self, function):
        if self.fault == "capture":
            raise RuntimeError("operation not permitted when stream is capturing")
        output = function()

        def replay():
            self.replays += 1
            if self.fault != "stale":
                for old, new in zip(tree_leaves(output), tree_leaves(function()), strict=True):
                    old.copy_(new)

        self.shapes.append(tuple(tree_leaves(output)[0].shape))
        self.held += (size := 100 * tree_leaves(output)[0].nbytes)
        return Recording(replay, output, size)

    def release(self):
        self.held = 0


class Centred(nn.Module):
    def forward(self, x):
        return x - x.mean(dim=0)


def graphed(model, recorder, level="exact"):
    optimizer = Optimizer(level, "cpu")
    return optimizer.model(model.eval(), recorder=recorder), optimizer


def assert_right(fast, model, sizes, tolerance=1e-5):
    inputs = [torch.randn(size, 4) for size in sizes]
    outputs = [fast(x) for x in inputs]  # All first, since a later replay must not change an earlier output.
    for x, output in zip(inputs, outputs, strict=True):
        torch.testing.assert_close(output, model(x), atol=tolerance, rtol=tolerance)


def test_batches_of_any_size_replay_a_few_graphs():
    fast, optimizer = graphed(model := nn.Linear(4, 2), recorder := Recorder())
    assert_right(fast, model, [*range(1, 17)] * 3)
    assert sorted(rows for rows, _ in recorder.shapes) == [1, 2, 3, 4, 6, 8, 12, 16]
    assert recorder.replays > 32
    assert optimizer.news()["optimizations"]["inUse"] == [GRAPHS]


def test_a_model_that_mixes_its_rows_gets_graphs_of_exact_shapes():
    fast, _ = graphed(model := Centred(), recorder := Recorder())
    for _ in range(4):  # Even when the first inputs could not show it.
        assert not fast(torch.zeros(5, 4)).any()
    assert_right(fast, model, [5, 7] * 4)
    assert set(recorder.shapes[1:]) == {(5, 4), (7, 4)}


@pytest.mark.parametrize(("fault", "reason"), [("capture", "not permitted"), ("stale", "off by")])
def test_graphs_that_fail_or_differ_are_dropped_with_the_reason(fault, reason, caplog):
    fast, optimizer = graphed(model := nn.Linear(4, 2), Recorder(fault=fault))
    assert_right(fast, model, [4] * 12)
    assert reason in optimizer.news()["optimizations"]["notInUse"][GRAPHS]
    assert f"Running without {GRAPHS}" in caplog.text


def test_a_bad_input_raises_and_costs_no_graph():
    fast, optimizer = graphed(model := nn.Linear(4, 2), Recorder())
    assert_right(fast, model, [2] * 3)
    for _ in range(3):
        with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
            fast(torch.ones(5, 9))
    assert optimizer.news()["optimizations"]["inUse"] == [GRAPHS]


def test_memory_is_bounded_and_the_largest_shapes_go_without():
    fast, _ = graphed(model := nn.Linear(4, 2), recorder := Recorder(budget=10_000))
    for size in [1, 2, 4, 64] * 6:
        assert_right(fast, model, [size])
        assert recorder.held <= recorder.budget
    assert recorder.shapes.count((64, 2)) == 1 and recorder.held > 0


def test_the_number_of_graphs_is_bounded(monkeypatch):
    monkeypatch.setattr(graphs, "MAX_GRAPHS", 2)
    fast, _ = graphed(model := nn.Linear(4, 2), recorder := Recorder())
    assert_right(fast, model, [1, 2, 3, 4] * 4)
    assert len(recorder.shapes) == 2


def test_a_model_with_state_is_never_run_twice():
    class Counter(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("calls", torch.zeros(1))

        def forward(self, x):
            return x + self.calls.add_(1)

    fast, optimizer = graphed(Counter(), Recorder())
    assert [fast(torch.zeros(1)).item() for _ in range(5)] == [1, 2, 3, 4, 5]
    assert "buffers" in str(optimizer.news())


def test_an_overflow_drops_half_precision_and_keeps_the_graphs(as_on_a_gpu):
    fast, optimizer = graphed(model := nn.Linear(4, 2), Recorder(), "fast")
    assert_right(fast, model, [2] * 4, tolerance=0.02)
    assert optimizer.news()["optimizations"]["inUse"] == ["float16", GRAPHS]
    torch.testing.assert_close(fast(huge := torch.full((2, 4), 1e6)), model(huge))
    assert_right(fast, model, [2] * 4)
    report = optimizer.news()["optimizations"]
    assert report["inUse"] == [GRAPHS] and "non-finite" in report["notInUse"]["float16"]


def test_a_failed_capture_keeps_half_precision(as_on_a_gpu):
    fast, optimizer = graphed(model := nn.Linear(4, 2), Recorder(fault="capture"), "fast")
    assert_right(fast, model, [2] * 6, tolerance=0.02)
    assert optimizer.news()["optimizations"]["inUse"] == ["float16"]


@pytest.mark.parametrize("left", [False, True])
def test_texts_are_padded_to_buckets_and_come_back_in_order(left):
    def step(model, features, scale=1):
        assert features["input_ids"].shape[1] <= 40
        assert features["attention_mask"][:, -1 if left else 0].all()
        assert (features["input_ids"][features["attention_mask"] == 0] == 99).all()
        return scale * (model(features["input_ids"]) * features["attention_mask"][..., None]).sum(dim=1)

    optimizer, model, recorder = Optimizer("exact", "cpu"), nn.Embedding(100, 3), Recorder()
    forward = TextModel(
        optimizer, optimizer.model(model, step, recorder=recorder), {"input_ids": 99}, 40, left=left
    )
    texts = [{"input_ids": list(range(n)), "attention_mask": [1] * n} for n in (40, 3, 17, 1, 33, 3, 20)]
    expected = torch.stack([model.weight[: len(text["input_ids"])].sum(dim=0) for text in texts])
    for scale in (1, 1, 1, 2, 2, 2):
        torch.testing.assert_close(forward(texts, scale=scale), scale * expected)
    assert recorder.replays and optimizer.news()["optimizations"]["notInUse"] == {}
