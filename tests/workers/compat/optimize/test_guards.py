"""A graph, a copy or an engine never answers for a model that has changed, or that it cannot follow.

Each model has a twin that runs plainly, and every answer of the two is compared.
"""

import copy
import functools
import itertools
import random
import time
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

from tests.support.cuda_graphs import Card
from ts._optimize import Optimizer, state
from ts._optimize.engines.compiled import OPENVINO
from ts._optimize.model import GRAPHS, FastModel
from ts._optimize.optimizer import MODEL_PATHS

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit")

QUIET_CALLS = 70  # The next comparison with the plain model is then 58 calls away.
SCALE = 1.0


class Net(nn.Module):
    shift = 0.0

    def __init__(self):
        super().__init__()
        self.layer, self.extra = nn.Linear(128, 128), nn.Identity()
        self.temperature, self.table = 1.0, torch.ones(128)
        self.config = SimpleNamespace(gains={"all": [1.0]}, array=np.ones(1))
        self.register_buffer("bias", torch.zeros(128))

    def forward(self, x):
        gain = self.config.gains["all"][0] * float(self.config.array[0]) * SCALE * (3 if self.training else 1)
        return self.extra(self.layer(x)) * gain * self.table / self.temperature + self.bias + self.shift


def in_place(change):
    return torch.no_grad()(lambda model, _: change(model))


CHANGES = {
    "an attribute": lambda model, _: setattr(model, "temperature", 10),
    "a value deep in an attribute": lambda model, _: model.config.gains["all"].insert(0, 5.0),
    "an array": lambda model, _: model.config.array.fill(5),
    "a class attribute": lambda _, patch: patch.setattr(Net, "shift", 5.0),
    "an attribute over the class's": lambda model, _: setattr(model, "shift", 5.0),
    "a global": lambda _, patch: patch.setitem(globals(), "SCALE", 5.0),
    "the mode": lambda model, _: model.train(),
    "an adapter": lambda model, _: setattr(model, "extra", nn.Softplus()),
    "a hook": lambda model, _: model.extra.register_forward_hook(lambda layer, x, y: -y),
    "a library's method": lambda _, patch: patch.setattr(nn.Identity, "forward", lambda self, x: -x),
    "a tensor": lambda model, _: setattr(model, "table", -model.table),
    "a tensor's values": in_place(lambda model: model.table.neg_()),
    "a buffer's values": in_place(lambda model: model.bias.add_(5)),
    "loaded weights": lambda model, _: model.layer.load_state_dict(nn.Linear(128, 128).state_dict()),
    "a weight's data": lambda model, _: setattr(model.layer.weight, "data", -model.layer.weight.data),
    "a write through data": lambda model, _: model.layer.weight.data.neg_(),
    "a write to one row": lambda model, _: model.layer.weight.data[7].fill_(9),
}


@pytest.fixture(
    params=["graphs", "int8", "float16", "graphs of float16", pytest.param("engine", marks=pytest.mark.slow)]
)
def serve(request):
    """Gives what answers for a model by that path, and its optimizer."""
    request.getfixturevalue("as_on_a_gpu" if "float16" in request.param else "always_quicker")

    def serve(model):
        optimizer = Optimizer("exact" if request.param == "graphs" else "fast", "cpu")
        if request.param == "engine":
            request.getfixturevalue("converter")
            optimizer = request.getfixturevalue("with_engines")()
        return FastModel(
            optimizer, model.eval(), recorder=Card() if "graphs" in request.param else None
        ), optimizer

    return serve


def report(optimizer):
    optimizer.changed = True  # Whether or not it is news.
    return optimizer.news()["optimizations"]


def assert_same(fast, plain, inputs):
    with torch.inference_mode():
        for x in inputs:
            found, expected = fast(x), plain(x.clone())
            assert (found - expected).norm() <= 0.05 * expected.norm()


def batches(count, *shape):
    return (torch.randn(shape or (2, 128)) for _ in range(count))


@pytest.mark.parametrize("change", CHANGES)
def test_the_very_next_answer_follows_a_change(serve, change, monkeypatch):
    fast, optimizer = serve(model := Net())
    assert_same(fast, model, batches(QUIET_CALLS))
    paths = report(optimizer)["inUse"]
    CHANGES[change](model, monkeypatch)
    assert_same(fast, model, batches(6))
    if paths == [OPENVINO] and change == "a library's method":  # The converter has its own libraries.
        assert "has replaced Identity.forward" in report(optimizer)["notInUse"][OPENVINO]
    else:
        assert paths and report(optimizer)["inUse"] == paths


@pytest.mark.parametrize("made", ["from NumPy", "in inference mode"])
def test_weights_that_count_no_writes_are_watched_too(serve, made):
    with torch.inference_mode(made == "in inference mode"):
        model, values = nn.Linear(128, 128), np.random.default_rng(0).normal(size=(128, 128)).astype("f4")
        if made == "from NumPy":
            model.weight = nn.Parameter(torch.from_numpy(values))
    fast, optimizer = serve(model)
    assert_same(fast, model, batches(QUIET_CALLS))
    assert report(optimizer)["inUse"]
    with torch.inference_mode():
        np.negative(values, out=values) if made == "from NumPy" else model.weight.neg_()
    assert_same(fast, model, batches(6))


def test_an_attribute_set_to_the_same_value_costs_nothing_and_one_that_keeps_changing_is_named(serve):
    fast, optimizer = serve(model := Net())
    for temperature in ["1"] * 20:
        model.temperature = float(temperature)
        assert_same(fast, model, batches(1))
    assert not report(optimizer)["notInUse"]
    for model.temperature in range(2, 12):
        assert_same(fast, model, batches(2))
    found = report(optimizer)
    assert not found["inUse"] and found["notInUse"][MODEL_PATHS] == "Net.temperature changes between calls"


def test_a_model_that_does_not_change_has_its_paths_chosen_once(serve, caplog):
    class Steady(Net):
        pass

    fast, _ = serve(model := Steady())
    with caplog.at_level("INFO"):
        assert_same(fast, model, batches(10))
    assert caplog.messages and len(caplog.messages) == len(set(caplog.messages))


class Scripted(nn.Linear):
    def __init__(self):
        super().__init__(128, 128)
        self.gains = [1.0]

    def forward(self, x):
        return nn.functional.linear(x, self.weight) * self.gains[0]


@pytest.mark.parametrize("level", ["exact", "fast"])
def test_torchscripts_attributes_are_guarded(as_on_a_gpu, level):
    model, optimizer = torch.jit.script(Scripted()), Optimizer(level, "cpu")
    fast = FastModel(optimizer, model, recorder=Card())
    assert_same(fast, model, batches(QUIET_CALLS))
    assert GRAPHS in report(optimizer)["inUse"]
    model.gains = [5.0]
    assert_same(fast, model, batches(6))


class Growing(nn.Linear):
    def __init__(self):
        super().__init__(128, 128)
        self.register_buffer("positions", torch.arange(4.0), persistent=False)

    def forward(self, x):
        if len(x) > len(self.positions):  # As in dynamic rotary embeddings, the old positions move too.
            self.positions = torch.arange(len(x), dtype=x.dtype) * 3
        return super().forward(x) + self.positions[: len(x), None]


class Counting(nn.Linear):
    def __init__(self, kind):
        super().__init__(128, 128)
        self.kind, self.number = kind, 0
        self.register_buffer("tensor", torch.zeros(1))

    def forward(self, x):
        if self.kind == "number" or (self.kind == "large batches" and len(x) > 2):
            self.number += 1
        elif self.kind == "tensor":
            self.tensor += 1
        elif self.kind == "data":
            self.tensor.data += 1
        elif self.kind == "large values" and x.max() > 50:
            self.number += 1
        return super().forward(x) + 100 * (self.number + self.tensor)


@pytest.mark.parametrize("kind", ["table", "number", "tensor", "data", "large batches", "large values"])
def test_a_model_that_changes_itself_sees_each_call_once(serve, kind):
    model = Growing() if kind == "table" else Counting(kind)
    twin, (fast, _) = copy.deepcopy(model), serve(model)
    odd = [torch.randn(9, 128), torch.full((9, 128), 99.0), torch.full((2, 128), 99.0)]
    assert_same(fast, twin, [*batches(QUIET_CALLS), *odd, *batches(6), *odd])


def test_a_librarys_model_that_only_we_hold_is_checked_after_its_python_has_run():
    def step(model, x):  # As a library's model that grows a table.
        if len(x) > len(model.table):
            model.table = torch.arange(len(x)) * 3.0
        return model(x) + model.table[: len(x), None]

    (model := nn.Linear(128, 128)).table = torch.arange(4.0)
    twin = functools.partial(step, copy.deepcopy(model))
    fast = FastModel(Optimizer("exact", "cpu"), model, step, private=True, recorder=(card := Card()))
    assert_same(fast, twin, [*batches(QUIET_CALLS), *batches(1, 9, 128), *batches(6)])
    assert card.shapes == [(2, 128)] * 2


def test_a_tensor_that_a_librarys_cache_lets_go_of_stays_for_the_graph():
    table = functools.lru_cache(1)(lambda length: torch.arange(length, dtype=torch.float32)[:, None])

    def step(model, x):
        return model(x) + table(len(x))

    fast = FastModel(Optimizer("exact", "cpu"), model := nn.Linear(128, 128), step, recorder=(card := Card()))
    assert_same(
        fast, functools.partial(step, model), [*batches(QUIET_CALLS), *batches(1, 9, 128), *batches(6)]
    )
    assert card.replays > QUIET_CALLS


COUNTER = itertools.count()
cached = functools.lru_cache(torch.ones)


@pytest.mark.parametrize(
    ("forward", "reason"),
    [
        (lambda x: x * (time.time() // 3600), "uses time"),
        (lambda x: -x if random.random() < 1e-9 else x, "uses random"),
        (lambda x: -x if np.random.rand() < 1e-9 else x, "uses random"),
        (lambda x: -x if torch.rand(()) < 0 else x, "reads the values in a tensor"),
        (lambda x: -x if x.max() > 50 else x, "reads the values in a tensor"),
        (lambda x: x * min(max(x.tolist()[0]), 1), "uses tolist"),
        (lambda x: x * (next(COUNTER) < 10**6), "COUNTER is a count"),
        (lambda x: x + cached(128), "cached is a _lru_cache_wrapper"),
    ],
)
def test_code_that_a_graph_could_not_follow_gets_none(forward, reason):
    model, optimizer = nn.Module(), Optimizer("exact", "cpu")
    model.forward = forward
    fast = FastModel(optimizer, model, recorder=(card := Card()))
    for x in batches(6):
        fast(x)
    assert not card.replays and reason in report(optimizer)["notInUse"][GRAPHS]


class Ordinary(nn.Module):
    def __init__(self):
        super().__init__()
        print("Set-up code may do as it likes", time.time())
        self.conv, self.norm, self.drop = nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4), nn.Dropout()

    @torch.no_grad()
    def forward(self, x):
        x = nn.functional.relu(self.norm(self.conv(x)), inplace=True)
        return self.drop(x.reshape(x.size(0), -1)) / np.sqrt(len(self.conv.weight))


@pytest.mark.parametrize("form", ["eager", "traced", "exported", "torchvision"])
def test_ordinary_models_still_get_graphs(form):
    model, shape = Ordinary().eval(), (2, 1, 8, 8)
    if form == "traced":
        model = torch.jit.trace(model, torch.randn(shape))
    elif form == "exported":
        model = torch.export.export(model, (torch.randn(shape),)).module()
    elif form == "torchvision":
        model, shape = pytest.importorskip("torchvision").models.resnet18().eval(), (2, 3, 32, 32)
    fast = FastModel(optimizer := Optimizer("exact", "cpu"), model, recorder=Card())
    assert_same(fast, model, batches(6, *shape))
    assert report(optimizer) == {"level": "exact", "inUse": ["channels-last", GRAPHS], "notInUse": {}}


def test_a_layers_hook_is_not_lost_with_the_layer(serve):
    (model := Net()).layer.register_forward_hook(lambda layer, x, y: y.clamp(-10, 10))
    assert_same(serve(model)[0], model, [*batches(QUIET_CALLS), 100 * torch.randn(2, 128)])


def test_a_model_with_too_much_to_check_runs_as_it_is(serve):
    (model := Net()).words = list(range(state.MAX_VALUES))
    fast, optimizer = serve(model)
    assert_same(fast, model, batches(3))
    assert "more than 200,000 values" in report(optimizer)["notInUse"][MODEL_PATHS]


def test_channels_last_is_undone_for_a_shape_that_cannot_have_it():
    class Flat(nn.Conv2d):
        def forward(self, x):
            return super().forward(x).view(len(x), -1)

    twin = copy.deepcopy(model := Flat(3, 4, 3))
    fast = FastModel(optimizer := Optimizer("exact", "cpu"), model)
    assert_same(fast, twin, batches(2, 2, 3, 3, 3))
    assert report(optimizer)["inUse"] == ["channels-last"]
    assert_same(fast, twin, batches(2, 2, 3, 8, 8))
    assert "view size" in report(optimizer)["notInUse"]["channels-last"]
