"""The fast paths on a real GPU. Each must be in use, since falling back would hide that it is broken."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

from tests.workers.compat.vision_cases import encoded, picture
from ts._optimize import Optimizer
from ts._optimize.model import GRAPHS

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device"),
]

RESNET = """
    import torch
    from torchvision.models.resnet import BasicBlock, ResNet

    class Net(ResNet):
        def __init__(self):
            torch.manual_seed(0)
            super().__init__(BasicBlock, [1, 1, 1, 1], num_classes=5)
"""
EXACT = {"preprocess helpers", "pinned copies", "channels-last", GRAPHS}


@pytest.mark.parametrize(("level", "tolerance"), [("exact", 5e-3), ("fast", 5e-2)])
def test_graphs_give_the_plain_answers(level, tolerance):
    model = nn.Sequential(nn.Linear(64, 64), nn.GELU(), nn.Linear(64, 8)).cuda().eval()
    fast = (optimizer := Optimizer(level, "cuda:0")).model(model)
    for size in [*range(1, 20)] * 3:
        x = torch.randn(size, 64)
        torch.testing.assert_close(fast(x), model(x.cuda()), atol=tolerance, rtol=tolerance)
    report = optimizer.news()["optimizations"]
    assert GRAPHS in report["inUse"] and not report["notInUse"]


def test_a_model_that_waits_for_the_gpu_falls_back_and_leaves_cuda_usable():
    class Branching(nn.Module):
        def forward(self, x):
            return x + 1 if x.sum() > 0 else x - 1

    fast = (optimizer := Optimizer("exact", "cuda:0")).model(Branching())
    for value in [1.0, -1.0] * 4:
        assert fast(torch.full((2, 2), value)).tolist() == [[2 * value] * 2] * 2
    assert GRAPHS in optimizer.news()["optimizations"]["notInUse"]
    assert torch.cuda.current_stream() == torch.cuda.default_stream()
    assert torch.rand(2, device="cuda").isfinite().all()


@pytest.mark.parametrize(
    ("level", "paths"), [("exact", EXACT), ("fast", {"float16", "JPEG decoding on the GPU"})]
)
def test_an_unchanged_image_archive_gets_every_fast_path(server, level, paths):
    for name in "off", level:
        config = {"optimize": name, "batchSize": 8, "maxBatchDelay": 5, "deviceType": "gpu"}
        archive = {"handler": "image_classifier", "modelFile": "model.py", "config": config}
        server.deploy(f"{level}-{name}", {"model.py": RESNET}, **archive)
    bodies = [encoded(picture().rotate(n), "JPEG" if n % 4 else "PNG") for n in range(200)]
    with ThreadPoolExecutor(24) as pool:
        plain, quick = (
            list(pool.map(lambda body, name=name: server.predict(name, content=body).json(), bodies))
            for name in (f"{level}-off", f"{level}-{level}")
        )
    for one, other in zip(plain, quick, strict=True):
        assert other == pytest.approx(one, abs=0.02)
    report = server.describe(f"{level}-{level}")["handler"]["optimizations"]
    assert paths <= set(report["inUse"]) and not report["notInUse"]
