"""A model file under a real server, from its first request to a damaged cache."""

import io
import json
import os
import signal

import psutil
import pytest
import torch

from tests.app.cli.commands import relight
from tests.support.server import Server, is_gone, wait_for, write_mar
from ts._optimize.engines.converter import CONVERTER

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]

# Many small layers, so that the engine is several times as quick on any machine.
MODEL = """
from torch import nn

class Net(nn.Sequential):
    def __init__(self):
        blocks = ([nn.Linear(64, 64), nn.LayerNorm(64), nn.Tanh()] for _ in range(40))
        super().__init__(*(layer for block in blocks for layer in block))
"""
HANDLER = """
import torch

torch.manual_seed(0)
model = Net().eval()

@torch.inference_mode()
def predict(batch):
    return [model(torch.tensor(rows)).tolist() for rows in batch]
"""
ROWS = torch.randn(3, 64, generator=torch.Generator().manual_seed(0))


@pytest.fixture(scope="module")
def net():
    exec(MODEL, names := {})
    torch.manual_seed(0)
    return names["Net"]()


def write(path, net, **config):
    torch.save(net.state_dict(), weights := io.BytesIO())
    files = {"model.py": MODEL, "net.pth": weights.getvalue(), "sample.json": str(ROWS.tolist())}
    return write_mar(
        path, files, "array_handler", config=config, modelFile="model.py", serializedFile="net.pth"
    )


def converters(server):
    children = psutil.Process(server.process.pid).children(recursive=True)
    return [each for each in children if not is_gone(each) and each.cmdline()[-1:] == [CONVERTER]]


def paths(server, net):
    """After a request, which must be answered rightly whatever is in use."""
    answer = torch.tensor(server.predict("net", json=ROWS.tolist()).json())
    torch.testing.assert_close(answer, net(ROWS), atol=1e-4, rtol=0)
    return server.describe("net")["handler"]["optimizations"]


def test_the_engine_comes_in_the_background_and_outlives_workers_and_damage(net):
    server = Server({"engine_cache_size": "100MB", "model_memory": "4GB"})
    write(server.store / "net.mar", net, isolation="process", warmup=["sample.json"])

    def kill_the_worker():
        pid = server.wait_ready("net")["workers"][0]["pid"]
        os.kill(pid, signal.SIGKILL)
        wait_for(lambda: server.wait_ready("net")["workers"][0]["pid"] != pid)

    with server:
        server.wait_ready("net")
        (converter,) = wait_for(lambda: converters(server))  # The warm-up has started it.
        assert "being prepared" in paths(server, net)["notInUse"]["OpenVINO"]
        converter.kill()
        wait_for(lambda: "SIGKILL" in paths(server, net)["notInUse"]["OpenVINO"])

        kill_the_worker()
        (converter,) = wait_for(lambda: converters(server))
        kill_the_worker()
        wait_for(lambda: is_gone(converter), "the converter to end with its worker")
        wait_for(lambda: "OpenVINO" in paths(server, net)["inUse"])
        (weights,) = server.state.glob("engines/*/graph.weights")
        made = weights.stat().st_mtime_ns

        kill_the_worker()
        wait_for(lambda: "OpenVINO" in paths(server, net)["inUse"])
        assert weights.stat().st_mtime_ns == made

        whole = weights.read_bytes()
        weights.write_bytes(bytes(len(whole)))
        kill_the_worker()
        wait_for(lambda: "OpenVINO" in paths(server, net)["inUse"])
        assert weights.read_bytes() == whole


def test_a_thread_workers_engine_counts_in_its_models_memory(net):
    server = Server({"engine_cache_size": "100MB", "model_memory": "4GB"})
    write(server.store / "net.mar", net, isolation="thread")
    with server:
        server.wait_ready("net")
        without = wait_for(lambda: server.describe("net").get("memoryBytes"))
        wait_for(lambda: "OpenVINO" in paths(server, net)["inUse"])
        (facts,) = server.state.glob("engines/*/facts.json")
        size = json.loads(facts.read_bytes())["bytes"]
        assert size > 0
        wait_for(lambda: paths(server, net) and server.describe("net")["memoryBytes"] == without + size)


def test_a_handlers_own_model_gets_the_engine_under_fast(net):
    server = Server({"engine_cache_size": "100MB", "optimize": "fast"})
    write_mar(server.store / "net.mar", {"handler.py": MODEL + HANDLER})
    with server:
        server.wait_ready("net")
        wait_for(lambda: "OpenVINO" in paths(server, net)["inUse"])
        paths(server, net)


def test_check_waits_for_the_engine_and_says_what_it_gained(net, tmp_path):
    write(tmp_path / "net.mar", net)
    done = relight("check", "net.mar", cwd=tmp_path, env={"RELIGHT_ENGINE_CACHE_SIZE": "100MB"})
    assert done.returncode == 0 and "in use     OpenVINO (" in done.stdout, done.stdout
