"""Graphs in the test's own process: CUDA's, or in a rehearsal the stand-in's."""

import copy
import functools

import pytest
import torch
from torch import nn

from tests.gpu.support import ALLOWED, DEVICE, assert_close, assert_in_use, needs_cuda
from tests.support.cuda_graphs import Card
from ts._optimize import Optimizer
from ts._optimize.model import GRAPHS, FastModel, call

pytestmark = [pytest.mark.slow, pytest.mark.skipif(DEVICE == "mps", reason="needs a CUDA device")]

QUIET_CALLS = 70  # The next comparison with the plain model is then 58 calls away.


class Growing(nn.Linear):
    def __init__(self):
        super().__init__(64, 64)
        self.register_buffer("positions", torch.arange(4.0), persistent=False)

    def forward(self, x):
        if len(x) > len(self.positions):
            self.positions = torch.arange(len(x), device=x.device) / 2
        return super().forward(x) + self.positions[: len(x), None]


class Peak(nn.Linear):
    def forward(self, x):
        return super().forward(x / x.abs().max())


class Branching(nn.Linear):
    def forward(self, x):
        return super().forward(x if x.sum() > 0 else -x)


def mlp():
    return nn.Sequential(nn.Linear(64, 64), nn.GELU(), nn.Linear(64, 8))


def compare(row, model, inputs, *, level="exact", step=call, device=DEVICE, **choices):
    """Gives the report of the fast paths, once every answer has proved to be a plain twin's."""
    twin = copy.deepcopy(model.to(device).eval())
    optimizer = Optimizer(level, device)
    fast = FastModel(optimizer, model, step, recorder=Card() if device == "cpu" else None, **choices)
    with torch.inference_mode():
        found, expected = zip(*((fast(x), step(twin, x.to(device))) for x in inputs), strict=True)
    assert_close(row, found, expected, ALLOWED[level])
    return optimizer.news()["optimizations"]


def batches(*sizes):
    return [torch.randn(size, 64) for size in sizes]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize("level", ["exact", "fast"])
def test_graphs_of_padded_batches(row, level):
    report = compare(row, mlp(), batches(*range(1, 20)) * 3, level=level, batched=True)
    assert_in_use(row, report, [GRAPHS, "float16"] if (level, DEVICE) == ("fast", "cuda") else [GRAPHS])


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_graphs_of_torchscript(row):
    assert_in_use(row, compare(row, torch.jit.script(mlp()), batches(*[3, 5] * 8)), [GRAPHS])


def test_graphs_of_a_model_that_mixes_its_rows(row):
    inputs = batches(*[5] * QUIET_CALLS) + [x / 100 for x in batches(*[5] * 10)]
    assert_in_use(row, compare(row, Peak(64, 64), inputs), [GRAPHS])


def test_graphs_after_a_table_has_grown(row):
    assert_in_use(row, compare(row, Growing(), batches(*[2] * QUIET_CALLS, 9, *[2] * 10)), [GRAPHS])


def test_graphs_after_a_cache_has_freed_a_tensor(row):
    table = functools.lru_cache(1)(lambda length: torch.arange(length, device=DEVICE)[:, None] / 2)
    inputs = batches(*[2] * QUIET_CALLS, 9, 5, *[2] * 10)
    assert_in_use(row, compare(row, mlp(), inputs, step=lambda model, x: model(x) + table(len(x))), [GRAPHS])


def test_no_graphs_for_a_branch_on_data(row):
    report = compare(row, Branching(64, 64), [torch.full((2, 64), value) for value in [1.0, -1.0] * 4])
    assert_in_use(row, report, [])
    assert GRAPHS in report["notInUse"]


@needs_cuda
def test_cuda_works_after_a_failed_capture(row):
    def step(model, x):
        return model(x)[x[:, 0] > 0].sum(dim=0)  # CUDA must wait to learn how many rows that is.

    report = compare(row, mlp(), [torch.cat([torch.ones(1, 64), x]) for x in batches(*[4] * 6)], step=step)
    assert_in_use(row, report, [])
    assert GRAPHS in report["notInUse"] and torch.cuda.current_stream() == torch.cuda.default_stream()
    assert torch.rand(2, device="cuda").isfinite().all()


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA devices")
def test_graphs_on_the_second_gpu(row):
    assert_in_use(row, compare(row, mlp(), batches(*[3] * 8), device="cuda:1"), [GRAPHS])
