import pytest
import torch

from tests.workers.compat.optimize.converter import SharedConverter
from ts._optimize import Optimizer, model, precision
from ts._optimize.engines import compiled, conversion
from ts._optimize.engines.cache import Cache


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def always_quicker(monkeypatch):
    """What a timing decides belongs in the benchmarks."""
    monkeypatch.setattr(model, "speed_up", lambda *_: 2.0)
    monkeypatch.setattr(precision, "_cpu_has_bfloat16", lambda: False)


@pytest.fixture
def as_on_a_gpu(monkeypatch, always_quicker):
    """A GPU's first choice of precision, which a CPU can compute too."""
    half = next(precision.candidates("cuda", vectors=False))
    monkeypatch.setattr(precision, "candidates", lambda *_, **__: [half])


@pytest.fixture(scope="session")
def shared_converter():
    converter = SharedConverter()
    with converter.process:
        yield converter


@pytest.fixture
def with_engines(monkeypatch, tmp_path):
    """Makes optimizers that share a cache. A call that starts a conversion returns once that has ended."""
    monkeypatch.setattr(compiled, "MIN_BYTES", 0)
    monkeypatch.setattr(precision, "candidates", lambda *_, **__: [])

    def optimizer(level="exact"):
        made = Optimizer(level, "cpu")
        made.engine_cache = Cache(tmp_path / "engines", 10**8)
        made.after_load = lambda start: (start(), start.__self__.join())
        return made

    return optimizer


@pytest.fixture
def converter(monkeypatch, shared_converter):
    monkeypatch.setattr(conversion, "run_converter", shared_converter)
    shared_converter.conversions = 0
    return shared_converter
