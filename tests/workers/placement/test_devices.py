"""Devices and the CPU quota. Only the tests marked `gpu` need one."""

import os
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.support.faulty import error_of
from workers import host
from workers.errors import InvalidModel
from workers.handling import diagnosis
from workers.outcome import Remedy
from workers.placement.devices import Hardware, as_seen_by_child, choose_device, thread_share, usable_devices
from workers.pools.retries import Backoff, restart_delay_s
from workers.runners.process.launch import child_environment
from workers.spec import ModelSpec

CPU, MAC, GPUS = Hardware(8), Hardware(8, mps=True), Hardware(8, gpus=3, gpus_present=True)
FORBIDDEN = Hardware(8, gpus=0, gpus_present=True)  # number_of_gpu = 0
PAIRS, FIVE = {"parallel_type": "tp", "parallel_level": 2}, Hardware(8, gpus=5, gpus_present=True)


def spec(**options):
    return ModelSpec(name="m", model_dir=Path("/m"), handler="h.py", **options)


@pytest.mark.parametrize(
    ("hardware", "options", "expected"),
    [
        (CPU, {}, "cpu"),
        (CPU, {"device_ids": (0,)}, "cpu"),
        (MAC, {}, "cpu"),
        (MAC, {"device": "mps"}, "mps"),
        (FORBIDDEN, {}, "cpu"),
        (GPUS, {}, "cuda:0 cuda:1 cuda:2"),
        (GPUS, {"device": "cuda"}, "cuda:0 cuda:1 cuda:2"),
        (GPUS, {"device": "cpu", "device_ids": (1,)}, "cpu"),
        (GPUS, {"isolation": "thread"}, "cpu"),
        (GPUS, {"device": "cuda:2", "device_ids": (0,)}, "cuda:2"),
        (GPUS, {"device_ids": (2, 0)}, "cuda:2 cuda:0"),
        (GPUS, {"device_ids": (1, 3)}, "cuda:0 cuda:1 cuda:2"),
        (CPU, PAIRS, "cpu"),
        (GPUS, PAIRS, "cuda:0,1"),
        (FIVE, PAIRS, "cuda:0,1 cuda:2,3"),
        (FIVE, PAIRS | {"device": "cuda:1"}, "cuda:1,2 cuda:3,4"),
        (FIVE, PAIRS | {"device_ids": (4, 2, 0)}, "cuda:4,2"),
        (FIVE, PAIRS | {"device_ids": (4, 5)}, "cuda:0,1 cuda:2,3"),
        (FIVE, {"parallel_type": "custom", "parallel_level": 5}, "cuda:0,1,2,3,4"),
    ],
)
def test_the_devices_that_a_model_may_use(hardware, options, expected):
    assert usable_devices(spec(**options), hardware) == expected.split()


@pytest.mark.parametrize(
    ("hardware", "device"),
    [(CPU, "cuda"), (CPU, "mps"), (MAC, "cuda:0"), (FORBIDDEN, "cuda"), (GPUS, "cuda:3")],
)
def test_a_missing_device_is_refused_by_name(hardware, device):
    with pytest.raises(InvalidModel, match=f"asks for {device}"):
        usable_devices(spec(device=device), hardware)


@pytest.mark.parametrize("options", [{"device": "cuda:2"}, {"device_ids": (1,)}])
def test_too_few_gpus_for_one_worker_are_refused_by_number(options):
    with pytest.raises(InvalidModel, match="needs 2 GPUs, but 1 are usable"):
        usable_devices(spec(**PAIRS, **options), GPUS)


def test_workers_take_gpus_in_rotation_and_a_replacement_takes_the_free_place():
    usable, in_use = usable_devices(spec(), GPUS), []
    for _ in range(6):
        in_use.append(choose_device(usable, in_use))
    assert in_use == usable * 2
    in_use.remove("cuda:1")
    assert choose_device(usable, in_use) == "cuda:1"


def test_a_cpu_child_sees_no_gpu():
    base = {"CUDA_VISIBLE_DEVICES": "2,3"}
    assert child_environment(base, spec(), "cpu")["CUDA_VISIBLE_DEVICES"] == ""
    assert child_environment(base, spec(), "cuda:1")["CUDA_VISIBLE_DEVICES"] == "2,3"


@pytest.mark.parametrize(
    ("visible", "device", "shown", "first"),
    [
        (None, "cuda:3", None, "cuda:3"),
        (None, "cuda:2,3", "2,3", "cuda:0"),
        ("4,5,6,7", "cuda:3,0", "7,4", "cuda:0"),
        ("GPU-a,GPU-b,GPU-c", "cuda:1,2", "GPU-b,GPU-c", "cuda:0"),
    ],
)
def test_a_child_with_several_gpus_sees_only_those_and_counts_them_from_zero(visible, device, shown, first):
    base = {"CUDA_VISIBLE_DEVICES": visible} if visible else {}
    assert child_environment(base, spec(**PAIRS), device).get("CUDA_VISIBLE_DEVICES") == shown
    assert as_seen_by_child(device) == first


@pytest.mark.parametrize(
    ("error", "device", "remedy", "status"),
    [
        (RuntimeError("CUDA out of memory. Tried to allocate 2.00 GiB"), "cuda:0", Remedy.SPLIT, 507),
        (RuntimeError("MPS backend out of memory"), "mps", Remedy.SPLIT, 507),
        (RuntimeError("DefaultCPUAllocator: can't allocate memory"), "cpu", Remedy.SPLIT, 507),
        (RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED"), "cuda:0", Remedy.SPLIT, 507),
        (RuntimeError("CUDA error: device-side assert triggered"), "cuda:0", Remedy.REPLACE, 500),
        (RuntimeError("CUDA error: an illegal memory access was encountered"), "cuda:1", Remedy.REPLACE, 500),
        (RuntimeError("CUDA error: quoted from another service"), "cpu", Remedy.SPLIT, 503),
        (
            RuntimeError("Expected all tensors on one device, but found CUDA and CPU"),
            "cuda:0",
            Remedy.SPLIT,
            503,
        ),
        (ValueError("the text 'out of memory' is not a label"), "cuda:0", Remedy.SPLIT, 503),
    ],
)
def test_a_device_error_gets_its_remedy(error, device, remedy, status):
    fault = diagnosis.from_exception(error, spec(), device)
    assert (fault.remedy, fault.status) == (remedy, status)


@pytest.mark.parametrize(("cpus", "workers", "share"), [(8, 0, 8), (8, 1, 8), (8, 3, 2), (2, 20, 1)])
def test_workers_share_the_cores(cpus, workers, share):
    assert thread_share(cpus, workers) == share


@pytest.mark.skipif(sys.platform != "linux" or not host.LINUX, reason="control groups are Linux's")
@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({}, 20),
        ({"cpu.max": "max 100000\n"}, 20),
        ({"cpu.max": "200000 100000\n"}, 2),
        ({"cpu.max": "250000 100000\n"}, 2),
        ({"cpu.max": "10000 100000\n"}, 1),
        ({"cpu.max": "6400000 100000\n"}, 20),
        ({"cpu/cpu.cfs_quota_us": "400000\n", "cpu/cpu.cfs_period_us": "100000\n"}, 4),
        ({"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, 20),
    ],
)
def test_a_containers_quota_counts_and_not_the_twenty_cores_that_it_sees(tmp_path, monkeypatch, files, cores):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(20)))
    (tmp_path / "cpu").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    assert host.cpu_quota(tmp_path) == cores


def test_retries_back_off_to_once_a_minute_and_end_only_for_a_model_that_never_loaded():
    assert [restart_delay_s(n) for n in (1, 2, 3, 4, 8, 10_000)] == [0, 1, 2, 4, 60, 60]
    served, never = Backoff(), Backoff()
    for now in range(1, 20):
        served.failed(now)
        never.failed(now, give_up_after_s=300)
    assert (served.next_try, never.next_try) == (19 + 60, float("inf"))


ON_A_GPU = """
    import os, torch

    def handle(data, context):
        device = context.system_properties["device"]
        jobs = [row["body"]["do"] for row in data or []]
        if jobs.count("greedy") > 1:
            torch.empty(2**50, device=device)
        if "spoil" in jobs:
            torch.ones(1, device=device)[torch.tensor([9], device=device)].cpu()
        return [{"device": str(torch.ones(1, device=device).device), "pid": os.getpid()} for _ in jobs]
"""


@pytest.mark.gpu
@pytest.mark.skipif(not host.count_gpus(), reason="needs a CUDA device")
class TestOnAGpu:
    def test_a_model_gets_a_gpu_in_a_child_and_the_server_never_opens_one(self, server, deploy):
        model = deploy(ON_A_GPU)
        assert model.wait_placed("process") == "its device is cuda"
        assert model.answer()["device"] == "cuda:0"
        opened = [os.path.realpath(link) for link in Path(f"/proc/{server.process.pid}/fd").iterdir()]
        assert not any(path.startswith("/dev/nvidia") for path in opened)

    def test_out_of_memory_is_retried_in_halves_by_the_same_child(self, deploy):
        model = deploy(ON_A_GPU, batchSize=2, maxBatchDelay=60_000, splitFailedBatches=True)
        with ThreadPoolExecutor() as pool:
            first, second = pool.map(model.answer, ["greedy"] * 2)
        assert first == second and model.describe()["restarts"] == 0

    def test_a_spoiled_context_replaces_the_child(self, deploy):
        model = deploy(ON_A_GPU)
        before = model.answer()["pid"]
        assert "CUDA error" in error_of(model.ask("spoil"), 500)
        assert model.answer()["pid"] != before
