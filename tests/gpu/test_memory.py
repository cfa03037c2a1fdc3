"""Models take turns in `gpu_memory`, and one that sleeps gives its memory back."""

import psutil
import pytest

from tests.gpu.support import answer, needs_cuda
from tests.support.server import Server, wait_for, write_mar

pytestmark = [pytest.mark.slow, needs_cuda]

GIB = 2**30
HANDLER = f"""
    import os, torch

    def handle(data, context):
        global weights
        if data is None:
            weights = torch.ones({GIB}, dtype=torch.uint8, device=context.system_properties["device"])
        return data and [{{"pid": os.getpid(), "last": int(weights[-1])}}]
"""


def test_gpu_memory_budget(row, tmp_path):
    """Each worker also has CUDA's own context, of up to 1 GiB, so there is room for one of the two."""
    names = ["first", "second"]
    models = [{"url": str(write_mar(tmp_path / f"{name}.mar", HANDLER)), "lazy": True} for name in names]
    with Server({"device": "cuda:0", "gpu_memory": "2200MiB", "models": models}) as server:
        pids = []
        for name in names * 2:
            reply = answer(server, name).json()
            assert reply["last"] == 1
            wait_for(lambda: not any(map(psutil.pid_exists, pids)), "the other model to sleep")
            pids.append(reply["pid"])
        row["Notes"] = f"{len(set(pids))} loads"
