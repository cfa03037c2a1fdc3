import threading
from types import SimpleNamespace

import pynvml
import pytest

from app.metrics.system import SystemMonitor

LABELS = (("Level", "Host"), ("Hostname", "h"))


@pytest.fixture
def nvml(monkeypatch):
    """Stand in for a driver with two cards, the second under MIG. Returns a list of its initialisations."""

    def utilization(card):
        if card == 1:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)
        return SimpleNamespace(gpu=37)

    started = []
    for name, function in {
        "nvmlInit": lambda: started.append(True),
        "nvmlShutdown": lambda: None,
        "nvmlDeviceGetCount": lambda: 2,
        "nvmlDeviceGetHandleByIndex": lambda index: index,
        "nvmlDeviceGetUtilizationRates": utilization,
        "nvmlDeviceGetMemoryInfo": lambda card, version: SimpleNamespace(used=[2**30, 0][card], total=2**32),
    }.items():
        monkeypatch.setattr(pynvml, name, function)
    return started


def gpu_readings(monitor):
    return {(r.name, dict(r.labels)["DeviceId"]): r.value for r in monitor.read() if r.name.startswith("GPU")}


def test_the_host_is_measured_in_torchserves_units():
    values = {reading.name: reading.value for reading in SystemMonitor(LABELS, gpus=False).read()}
    assert all(0 <= values[f"{part}Utilization"] <= 100 for part in ("CPU", "Memory", "Disk"))
    assert 100 < values["MemoryUsed"] + values["MemoryAvailable"] < 2**26
    assert values["DiskUsage"] + values["DiskAvailable"] < 2**24


def test_each_gpu_reports_what_it_can_measure(nvml):
    assert gpu_readings(SystemMonitor(LABELS, gpus=True)) == {
        ("GPUUtilization", "0"): 37,
        ("GPUMemoryUsed", "0"): 1024,
        ("GPUMemoryUtilization", "0"): 25,
        ("GPUMemoryUsed", "1"): 0,
        ("GPUMemoryUtilization", "1"): 0,
    }
    assert gpu_readings(SystemMonitor(LABELS, gpus=False)) == {}


def test_a_card_that_is_lost_does_not_hide_the_others(nvml, monkeypatch, caplog):
    def card(index):
        if index == 0:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_GPU_IS_LOST)
        return index

    monkeypatch.setattr(pynvml, "nvmlDeviceGetHandleByIndex", card)
    assert {device for _, device in gpu_readings(SystemMonitor(LABELS, gpus=True))} == {"1"}
    assert "GPU is lost" in caplog.text


@pytest.mark.parametrize(
    ("fault", "warnings"), [("DRIVER_NOT_LOADED", 1), ("hang", 1), ("LIBRARY_NOT_FOUND", 0)]
)
def test_a_broken_driver_costs_only_the_gpu_metrics_and_one_warning(
    nvml, fault, warnings, monkeypatch, caplog
):
    def start():
        if fault != "hang":
            raise pynvml.NVMLError(getattr(pynvml, f"NVML_ERROR_{fault}"))
        threading.Event().wait()

    monkeypatch.setattr("app.metrics.system.MAX_AGE_S", 0)
    monkeypatch.setattr("app.metrics.system.NVML_TIMEOUT_S", 0.2 if fault == "hang" else 30)
    monkeypatch.setattr(pynvml, "nvmlInit", start)
    monitor = SystemMonitor(LABELS, gpus=True)
    assert gpu_readings(monitor) == {}
    assert "MemoryUsed" in {reading.name for reading in monitor.read()}
    assert len(caplog.messages) == warnings


def test_frequent_scrapes_share_one_measurement(nvml, monkeypatch):
    monkeypatch.setattr("app.metrics.system.MAX_AGE_S", 3600)
    monitor = SystemMonitor(LABELS, gpus=True)
    assert monitor.read() == monitor.read()
    assert len(nvml) == 1
