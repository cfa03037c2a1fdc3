"""Models that compete for memory, on a real server with room for two of them."""

import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

from app.config.load import SettingsError, load_settings
from tests.support.faulty import error_of
from tests.support.heavy import HEAVY
from tests.support.server import ROOT, Server, wait_for, write_mar

pytestmark = pytest.mark.slow

# A stand-in for the driver. Each process leaves what it has on the GPUs in a file named after it.
GPUS = """
import pathlib, psutil, pynvml
from types import SimpleNamespace as Record
from app.main import app
from workers import host

def running(card):
    files = [file for file in pathlib.Path("gpu").iterdir() if psutil.pid_exists(int(file.name))]
    hidden = pathlib.Path("in-a-container").exists()
    return [Record(pid=1 if hidden else int(f.name), usedGpuMemory=int(f.read_text())) for f in files]

def card(index):  # The first has fallen off the bus, which must not hide the second.
    if index == 0:
        raise pynvml.NVMLError(pynvml.NVML_ERROR_GPU_IS_LOST)

host.count_gpus = lambda: 2
pynvml.nvmlInit = pynvml.nvmlShutdown = lambda: None
pynvml.nvmlDeviceGetCount, pynvml.nvmlDeviceGetHandleByIndex = lambda: 2, card
pynvml.nvmlDeviceGetComputeRunningProcesses = running
pynvml.nvmlDeviceGetMemoryInfo = lambda card: Record(used=sum(p.usedGpuMemory for p in running(card)))
"""
ON_A_GPU = """
    import os, pathlib

    def handle(data, context):
        if data is None:
            size = context.model_yaml_config["gb"] * 10**9
            pathlib.Path(os.environ["GPU"], str(os.getpid())).write_text(str(size))
        return [context.system_properties["device"]]
"""


@pytest.fixture(scope="module")
def server():
    with Server({"model_memory": "260MB", "lazy": True}) as running:
        yield running


def test_the_least_recently_used_idle_model_makes_room(heavy):
    first, second, third = (heavy(100) for _ in range(3))
    for model in first, second, first, third:
        model.answer()
    second.wait_asleep()
    assert (first.status(), third.status()) == ("READY", "READY")
    assert 100e6 < third.describe()["memoryBytes"] < 130e6
    second.answer()
    assert (first.status(), third.status()) == ("SLEEPING", "READY")
    first.wait_logged(f"Going to sleep, because {second.name}/1.0 needs the room")


def test_a_busy_model_is_not_put_to_sleep_and_the_wait_for_it_has_a_limit(heavy, gate):
    busy, patient, hasty = heavy(180), heavy(180), heavy(180, startupTimeout=1.5)
    for model in patient, hasty:
        model.answer()
    with ThreadPoolExecutor() as clients:
        running = clients.submit(busy.answer, "gate", gate=gate)
        wait_for(gate.exists)
        waiting = clients.submit(patient.answer)
        try:
            assert "found no room within its startupTimeout (1.5 s)" in error_of(hasty.ask(), 503)
            assert (busy.status(), patient.status(), patient.describe()["workers"]) == (
                "READY",
                "LOADING",
                [],
            )
        finally:
            gate.unlink()
        assert running.result()["pid"] != waiting.result()["pid"]


def test_a_synchronous_registration_never_succeeds_without_a_load(server, heavy, gate):
    config = {"lazy": False, "idleTimeout": 60, "startupTimeout": 1.5}
    write_mar(server.store / "broken.mar", {"handler.py": "1 / 0", "weights": bytes(10**8)}, config=config)
    register = partial(server.register, "broken.mar", initial_workers=1)
    with heavy(180).queued(gate, []):
        assert "found no room within its startupTimeout (1.5 s)" in error_of(register(), 503)
    assert server.admin.get("/models/broken").status_code == 404
    assert "ZeroDivisionError" in error_of(register(), 500)


def test_a_synchronous_scaling_says_when_it_found_no_room(server, heavy, gate):
    busy, hasty = heavy(180), heavy(180, startupTimeout=1.5)
    hasty.answer()
    scale = partial(server.admin.put, f"/models/{hasty.name}?min_worker=1&synchronous=true")
    with busy.queued(gate, []):
        assert "found no room within its startupTimeout (1.5 s)" in error_of(scale(), 503)
        hasty.wait_asleep()
    assert (scale().status_code, hasty.status()) == (200, "READY")


def test_a_model_that_is_never_idle_takes_turns_and_loses_no_request(heavy):
    popular, rare, done = heavy(180), heavy(180), threading.Event()
    rare.answer()

    def keep_asking():
        pids = set()
        while not done.is_set():
            pids.add(popular.answer("sleep", seconds=0.1)["pid"])
        return pids

    with ThreadPoolExecutor() as clients:
        crowd = [clients.submit(keep_asking) for _ in range(5)]
        try:
            rare.wait_asleep()
            rare.answer()
        finally:
            done.set()
        assert len(set().union(*(each.result() for each in crowd))) == 2
    popular.wait_logged("has waited longer than any request for this model")


def test_a_model_that_can_never_fit_gets_both_numbers_and_is_measured_once(heavy, tmp_path):
    model = heavy(300, handler={"loads": str(tmp_path / "loads")})
    for _ in range(2):
        message = error_of(model.ask(), 503)
        assert "can never fit: it needs 3" in message and "model_memory is 260 MB" in message
    assert (tmp_path / "loads").read_text() == "load\n"


def test_a_model_that_never_sleeps_keeps_its_room(heavy):
    sleeper = heavy(180)
    sleeper.answer()
    pinned = heavy(150, lazy=False)
    sleeper.wait_asleep()
    _, held = error_of(sleeper.ask(), 503).split("of which models that never sleep hold ")
    assert int(held.removesuffix(" MB")) == pytest.approx(150, abs=5)
    assert pinned.status() == "READY"


def test_memory_taken_while_serving_is_counted(heavy):
    idle, growing = heavy(100), heavy(50)
    idle.answer()
    growing.answer("leak", mb=120)
    idle.wait_asleep()
    assert growing.describe()["memoryBytes"] > 170e6


def test_autoscaling_stops_at_the_budget(heavy):
    model, done = heavy(100, autoscale=True, maxWorkers=6), threading.Event()

    def keep_asking():
        while not done.is_set():
            model.answer("sleep", seconds=0.03)

    with ThreadPoolExecutor(8) as clients:
        crowd = [clients.submit(keep_asking) for _ in range(8)]
        try:
            model.wait_logged("Growing from 1 workers to 2")
            for _ in range(20):  # Each waits behind the crowd, so this spans several decisions.
                model.answer()
        finally:
            done.set()
    assert [each.result() for each in crowd] == [None] * 8
    assert model.describe()["targetWorkers"] == 2


def test_a_call_is_refused_if_it_cannot_fit_beside_its_caller(deploy, heavy):
    source = """
        import relight
        weights = b"x" * 150 * 10**6
        def predict(do: str, name: str) -> dict:
            return relight.model(name).predict(do=do)
    """
    small, large, caller = heavy(10), heavy(180), deploy(source)
    large.answer()
    caller.answer(name=small.name)
    assert "cannot fit beside the models that call it" in error_of(caller.ask(name=large.name), 503)


def test_a_shadow_with_no_room_is_skipped_and_the_answering_version_stays(server):
    for version in "1", "2":
        server.deploy("shadowed", HEAVY, version=version, config={"handler": {"mb": 150}})
    server.admin.put("/traffic/shadowed", json={"shadow": "2"}).raise_for_status()
    pids = set()

    def has_skipped_two():
        pids.add(server.predict("shadowed", json={}).json()["pid"])
        lines = server.admin.get("/metrics").text.splitlines()
        skipped = sum(float(line.split()[-1]) for line in lines if '"skipped"' in line)
        return skipped >= 2 and server.describe("shadowed/2")["awakeMemoryBytes"]

    wait_for(has_skipped_two, timeout=30)
    assert len(pids) == 1


def test_each_gpu_has_its_own_budget():
    settings = {
        "gpu_memory": "70GB",
        "lazy": True,
        "default_workers_per_model": 1,
        "disable_system_metrics": True,
    }
    server = Server(settings, app="gpus:app", env={"PYTHONPATH": ROOT})
    server.env["GPU"] = server.home / "gpu"
    server.env["GPU"].mkdir()
    (server.home / "gpus.py").write_text(GPUS)
    for name, gb in ("a", 40), ("b", 40), ("c", 40), ("huge", 80), ("contained", 20):
        write_mar(server.store / f"{name}.mar", ON_A_GPU, config={"gb": gb})
    with server:
        assert [server.predict(name).text for name in "abc"] == ["cuda:0", "cuda:1", "cuda:0"]
        wait_for(lambda: server.describe("a")["status"] == "SLEEPING")
        assert server.describe("b")["gpuMemoryBytes"] == 40 * 10**9
        server.predict("b")
        assert server.predict("a").text == "cuda:0"
        assert [server.describe(name)["status"] for name in "abc"] == ["READY", "READY", "SLEEPING"]
        (server.home / "in-a-container").touch()
        server.predict("contained")
        assert server.describe("contained")["gpuMemoryBytes"] == 20 * 10**9
        message = error_of(server.predict("huge"), 503)
        assert "80.00 GB" in message and "gpu_memory is 70.00 GB" in message


@pytest.mark.parametrize(
    ("text", "size"),
    [("8GB", 8 * 10**9), (" 1.5 gib", 3 * 2**29), ("0", 0), ("8", None), ("lots", None), ("-1GB", None)],
)
def test_a_budget_is_read_with_its_unit(text, size):
    if size is not None:
        assert load_settings(environ={"RELIGHT_MODEL_MEMORY": text}).model_memory == size
    else:
        with pytest.raises(SettingsError, match=r"model_memory.*with its unit"):
            load_settings(environ={"RELIGHT_MODEL_MEMORY": text})
