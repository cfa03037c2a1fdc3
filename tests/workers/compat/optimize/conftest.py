import pytest
import torch

from ts._optimize import model, precision


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def always_quicker(monkeypatch):
    """What a timing decides belongs in the benchmarks."""
    monkeypatch.setattr(model, "_speed_up", lambda *_: 2.0)
    monkeypatch.setattr(precision, "_cpu_has_bfloat16", lambda: False)


@pytest.fixture
def as_on_a_gpu(monkeypatch, always_quicker):
    """A GPU's first choice of precision, which a CPU can compute too."""
    half = next(precision.candidates("cuda", vectors=False))
    monkeypatch.setattr(precision, "candidates", lambda *_, **__: [half])
