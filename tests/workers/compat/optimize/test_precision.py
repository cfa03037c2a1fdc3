import copy
import inspect
import math
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from ts._optimize import Optimizer
from ts._optimize import model as fast_model
from ts._optimize.checks import Judge
from ts._optimize.model import FastModel
from ts._optimize.optimizer import MODEL_PATHS, Unsafe
from ts._optimize.own_model import find_model, speed_up_own_model
from ts._optimize.precision import Int8Linear


def wide():
    return nn.Sequential(nn.Linear(128, 256), nn.ReLU(), nn.Linear(256, 128)).eval()


def report(optimizer):
    return optimizer.news()["optimizations"]


@pytest.mark.parametrize("level", ["off", "exact"])
def test_only_fast_changes_any_digit(level):
    model, x = wide(), torch.randn(8, 128)
    fast = FastModel(Optimizer(level, "cpu"), model)
    assert all(torch.equal(fast(x), model(x)) for _ in range(3))


def test_fast_uses_int8_on_a_cpu_and_leaves_the_model_as_it_is(always_quicker):
    model, x, optimizer = wide(), torch.randn(8, 128), Optimizer("fast", "cpu")
    expected, fast = model(x), FastModel(optimizer, model)
    assert torch.equal(fast(x), expected)
    assert 0.999 < torch.cosine_similarity(fast(x), expected).min() < 1
    assert torch.equal(model(x), expected)
    assert report(optimizer) == {"level": "fast", "inUse": ["int8"], "notInUse": {}, "gains": {"int8": 2}}


def test_a_cpu_gives_up_no_digits_for_no_gain(always_quicker, monkeypatch):
    monkeypatch.setattr(fast_model, "speed_up", lambda *_: 0.5)
    model, x, optimizer = wide(), torch.randn(8, 128), Optimizer("fast", "cpu")
    fast = FastModel(optimizer, model)
    assert all(torch.equal(fast(x), model(x)) for _ in range(2))
    assert "0.50 times" in report(optimizer)["notInUse"]["int8"]


def test_an_outlying_channel_does_not_drown_the_others():
    layer, x = nn.Linear(128, 128), torch.randn(64, 128)
    x[:, 0] *= 300
    layer.weight.data[:, 0] /= 300
    smoothed, unsmoothed = (
        (Int8Linear(layer, peaks)(x) - layer(x)).norm() for peaks in (x.abs().amax(dim=0), torch.ones(128))
    )
    assert smoothed < unsmoothed / 5


def test_the_layer_that_rounding_would_spoil_stays_in_float32(always_quicker):
    layers = [nn.Linear(128, 128, bias=False) for _ in range(3)]
    with torch.no_grad():  # Two huge weights that cancel leave the rest of each row no levels.
        layers[0].weight[1] = layers[0].weight[0]
        layers[1].weight[:, :2] = torch.tensor([100.0, -100.0])
    model, x, optimizer = nn.Sequential(*layers), torch.randn(8, 128), Optimizer("fast", "cpu")
    fast = FastModel(optimizer, model)
    fast(x)
    assert 0.995 < torch.cosine_similarity(fast(x), model(x)).min() < 1
    assert report(optimizer)["inUse"] == ["int8"]


def test_a_later_difference_is_found_and_answered_plainly(as_on_a_gpu, caplog):
    model, optimizer = nn.Linear(128, 128, bias=False), Optimizer("fast", "cpu")
    fast = FastModel(optimizer, model)
    fast(torch.randn(8, 128))
    assert torch.equal(fast(tiny := torch.randn(8, 128) * 1e-9), model(tiny))
    assert "off by" in report(optimizer)["notInUse"]["float16"] and "Running without float16" in caplog.text


def test_one_clients_large_numbers_do_not_round_anothers_away():
    layer, x = nn.Linear(128, 128, bias=False), torch.randn(4, 128)
    x[0] *= 1e4
    Judge().compare(Int8Linear(layer, torch.ones(128))(x), layer(x), tolerance=0.03)


def test_a_clients_own_nan_does_not_end_half_precision(as_on_a_gpu):
    fast = FastModel(optimizer := Optimizer("fast", "cpu"), wide())
    for _ in range(4):
        assert fast(torch.randn(2, 128)).dtype == torch.float32
    assert fast(torch.full((2, 128), math.nan)).isnan().all()
    assert report(optimizer)["inUse"] == ["float16"]


@pytest.mark.parametrize(
    "found", [torch.tensor([1, 3]), torch.tensor([1.0, 2.0]), torch.tensor([1]), [1, 2], None]
)
def test_whole_numbers_shapes_and_structure_must_be_the_same(found):
    with pytest.raises(Unsafe):
        Judge().compare(found, torch.tensor([1, 2]), tolerance=10)


def test_one_wrong_row_is_not_hidden_by_many_right_ones():
    found = (expected := torch.ones(1000, 8)).clone()
    found[5] = 1.5
    with pytest.raises(match=r"off by 0\.5"):
        Judge().compare(found, expected, tolerance=0.1)


@pytest.mark.parametrize("width", [1, 100])
@pytest.mark.parametrize("size", [1, 0.01])
def test_a_large_output_excuses_no_error_in_a_small_one(width, size):
    judge, large, small = Judge(), torch.full((1, width), 1e4), torch.full((1, width), size * 1.0)
    with pytest.raises(Unsafe):
        Judge().compare(torch.cat([large, -small]), torch.cat([large, small]), tolerance=0.1)
    judge.compare(large, large, tolerance=0.1)
    with pytest.raises(Unsafe):
        judge.compare(-small, small, tolerance=0.1)


def test_a_score_near_zero_is_judged_by_the_usual_size_of_scores():
    judge, usual = Judge(), torch.tensor([[3.0], [-4.0], [5.0]])
    judge.compare(usual, usual, tolerance=0.1)
    judge.compare(torch.tensor([[0.03]]), torch.tensor([[0.001]]), tolerance=0.1)
    assert judge.distance(torch.tensor([[0.03]]), torch.tensor([[0.0]])) == pytest.approx(0.03)


def own(model):
    speed_up_own_model(optimizer := Optimizer("fast", "cpu"), SimpleNamespace(model=model))
    return optimizer


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize("prepare", [lambda model: model, torch.jit.script])
def test_a_handlers_own_model_is_sped_up_in_place(as_on_a_gpu, prepare):
    model, x = prepare(wide()), torch.randn(8, 128)
    expected, optimizer = model(x).detach(), own(model)
    with torch.no_grad():
        *_, output = (model(x) for _ in range(4))
        assert 0 < (output - expected).abs().max() < 0.01
        output.add_(1)  # It is an ordinary tensor.
    model(x.requires_grad_()).sum().backward()
    assert x.grad.any()
    assert report(optimizer) == {
        "level": "fast",
        "inUse": ["float16"],
        "notInUse": {},
        "gains": {"float16": 2},
    }


def test_a_handlers_copy_of_its_model_answers_for_itself(as_on_a_gpu):
    own(model := nn.Linear(4, 4, bias=False))
    other, x = copy.deepcopy(model), torch.ones(1, 4)
    with torch.no_grad():
        other.weight.zero_()
        assert model(x).any() and not other(x).any()
    assert list(inspect.signature(model.forward).parameters) == ["input"]


def test_a_model_with_hooks_or_gradients_runs_as_it_is(as_on_a_gpu):
    model, x, seen = wide(), torch.randn(8, 128), []
    optimizer = own(model)
    assert model(x).requires_grad
    assert "gradients" in report(optimizer)["notInUse"][MODEL_PATHS]
    model[1].register_forward_hook(lambda layer, inputs, output: seen.append(output.dtype))
    with torch.inference_mode():
        for _ in range(3):
            model(x)
    assert seen == [torch.float32] * 3
    assert "hooks" in report(optimizer)["notInUse"][MODEL_PATHS]


def test_a_call_that_carries_state_is_never_repeated(as_on_a_gpu):
    class Decoder(nn.Linear):
        def forward(self, x, cache=None):
            if cache:
                cache.steps += 1
            return super().forward(x)

    model, cache = Decoder(4, 4), SimpleNamespace(steps=0)
    own(model)
    with torch.inference_mode():
        model(torch.ones(1, 4))
        for _ in range(4):
            model(torch.ones(1, 4), cache=cache)
    assert cache.steps == 4


@pytest.mark.parametrize(
    "source",
    [
        "model = MODEL\ndef target(batch): pass",
        "class H:\n    model = MODEL\n    def initialize(self): pass\none = H()\ndef target(d, c): pass",
        "class H:\n    model = MODEL\n    def predict(self, batch): pass\ntarget = H()",
    ],
)
def test_the_model_is_found_in_every_form_of_handler(source):
    exec(source, names := {"MODEL": wide()})
    assert find_model(names["target"]) is names["MODEL"]
