"""A worker on the device fails in each way, says why, and then gives the answer that it gave before."""

import pytest
import torch

from tests.gpu.support import DEVICE, answer, assert_close, needs_cuda

pytestmark = pytest.mark.slow

HANDLER = """
    import ctypes, os, time, torch
    from ts.utils.util import PredictionException

    def handle(data, context):
        device = context.system_properties["device"]
        x = torch.arange(64.0, device=device).reshape(8, 8)
        fault = data and data[0]["body"]["fault"]
        if fault == "a refusal":
            raise PredictionException("refused", 400)
        if fault == "an exit":
            os._exit(3)
        if fault == "a segfault":
            ctypes.string_at(0)
        if fault == "a hang":
            time.sleep(3600)
        if fault == "out of memory":
            torch.empty(2**50, device=device)
        if fault == "a CUDA assert":
            x[torch.tensor([99], device=device)].cpu()
        current = torch.cuda.current_device() if x.is_cuda else None
        reply = {"y": (x @ x).tolist(), "device": str(x.device), "current": current, "pid": os.getpid()}
        return data and [reply]
"""


def deploy(server, name, **config):
    server.deploy(name, HANDLER, config={"isolation": "process", "responseTimeout": 8, **config})
    return lambda: answer(server, name, json={"fault": None}).json()


@pytest.fixture(scope="module")
def ask(server):
    return deploy(server, "faulty")


@pytest.mark.parametrize(
    ("fault", "status", "replaced"),
    [
        pytest.param("a refusal", 400, False, id="a refusal"),
        pytest.param("out of memory", 507, False, id="out of memory"),
        pytest.param("an exit", 500, True, id="an exit"),
        pytest.param("a segfault", 500, True, id="a segfault"),
        pytest.param("a hang", 504, True, id="a hang"),
        pytest.param("a CUDA assert", 500, True, id="a CUDA assert", marks=needs_cuda),
    ],
)
def test_recovery(row, server, ask, fault, status, replaced):
    before = ask()
    assert before["device"].startswith(DEVICE)
    response = server.predict("faulty", json={"fault": fault})
    row["Notes"] = f"{response.status_code} {response.json()['message'].partition(' (request')[0]}"
    assert response.status_code == status, row["Notes"]
    after = ask()
    assert_close(row, [after["y"]], [before["y"]], allowed=0)
    assert (after["pid"] != before["pid"]) == replaced


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA devices")
def test_recovery_on_the_second_gpu(server):
    ask = deploy(server, "second", deviceType="cuda:1")
    assert ask()["current"] == 1
    assert server.predict("second", json={"fault": "a CUDA assert"}).status_code == 500
    assert ask()["current"] == 1
