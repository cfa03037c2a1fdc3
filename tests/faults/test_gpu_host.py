"""A real server that is told that it has three GPUs. Its handlers never touch one."""

import pytest

from tests.support.faulty import error_of
from tests.support.server import ROOT, Server, write_mar

REPORTER = """
    import os

    def handle(data, context):
        if data and data[0]["body"]["do"] == "spoil":
            raise RuntimeError("CUDA error: device-side assert triggered")
        gpu = context.system_properties["gpu_id"]
        return [{"gpu": gpu, "visible": os.environ.get("CUDA_VISIBLE_DEVICES"), "pid": os.getpid()}]
"""


@pytest.fixture(scope="module")
def server():
    server = Server({"number_of_gpu": 2}, app="gpus:app", env={"PYTHONPATH": ROOT})
    (server.home / "gpus.py").write_text(
        "from app.main import app\nfrom workers import host\nhost.count_gpus = lambda: 3\n"
    )
    with server:
        yield server


def devices(model):
    return sorted(worker["device"] for worker in model.describe()["workers"])


def test_the_default_is_a_child_on_each_gpu_that_number_of_gpu_allows(server):
    write_mar(server.store / "default.mar", REPORTER)
    assert server.register("default.mar").status_code == 200
    workers = server.wait_ready("default", 2)["workers"]
    assert [(w["placement"], w["device"]) for w in workers] == [("process", "cuda:0"), ("process", "cuda:1")]
    server.admin.delete("/models/default")


def test_device_ids_choose_the_gpu_and_the_handler_is_told(deploy):
    assert deploy(REPORTER, deviceType="gpu", deviceIds=[1]).answer()["gpu"] == 1


def test_a_cpu_model_is_a_child_that_sees_no_gpu(deploy):
    model = deploy(REPORTER, deviceType="cpu")
    assert "must not see" in model.wait_placed("process")
    assert (model.answer()["gpu"], model.answer()["visible"]) == (None, "")


def test_a_gpu_beyond_number_of_gpu_is_refused(server):
    write_mar(server.store / "far.mar", REPORTER, config={"deviceType": "cuda:2"})
    assert "2 GPUs are usable" in error_of(server.register("far.mar", initial_workers=1), 400)


def test_a_spoiled_context_replaces_the_child_on_the_same_gpu(server, deploy):
    model = deploy(REPORTER, {"initial_workers": 2})
    before = {worker["pid"] for worker in model.describe()["workers"]}
    assert "CUDA error" in error_of(model.ask("spoil"), 500)
    after = {worker["pid"] for worker in server.wait_ready(model.name, 2)["workers"]}
    assert len(before & after) == 1 and devices(model) == ["cuda:0", "cuda:1"]
