import pytest

from app.metrics.system import SystemMonitor

LABELS = (("Level", "Host"), ("Hostname", "h"))


@pytest.fixture
def nvidia_smi(tmp_path, monkeypatch):
    """Put a shell script on PATH in nvidia-smi's place."""

    def install(script):
        program = tmp_path / "nvidia-smi"
        program.write_text(f"#!/bin/sh\n{script}\n")
        program.chmod(0o755)
        monkeypatch.setenv("PATH", str(tmp_path))

    return install


def gpu_readings(monitor):
    return {(r.name, dict(r.labels)["DeviceId"]): r.value for r in monitor.read() if r.name.startswith("GPU")}


def test_the_host_is_measured_in_torchserves_units():
    values = {reading.name: reading.value for reading in SystemMonitor(LABELS, gpus=False).read()}
    assert all(0 <= values[f"{part}Utilization"] <= 100 for part in ("CPU", "Memory", "Disk"))
    assert 100 < values["MemoryUsed"] + values["MemoryAvailable"] < 2**26
    assert values["DiskUsage"] + values["DiskAvailable"] < 2**24


def test_each_gpu_reports_what_it_can_measure(nvidia_smi):
    nvidia_smi("echo '0, 37, 1024, 4096'; echo 'A warning'; echo '1, [N/A], 0, 4096'")
    assert gpu_readings(SystemMonitor(LABELS, gpus=True)) == {
        ("GPUUtilization", "0"): 37,
        ("GPUMemoryUsed", "0"): 1024,
        ("GPUMemoryUtilization", "0"): 25,
        ("GPUMemoryUsed", "1"): 0,
        ("GPUMemoryUtilization", "1"): 0,
    }
    assert gpu_readings(SystemMonitor(LABELS, gpus=False)) == {}


@pytest.mark.parametrize("script", ["exit 9", "exec /bin/sleep 60"])
def test_a_broken_nvidia_smi_costs_only_the_gpu_metrics_and_one_warning(
    nvidia_smi, script, monkeypatch, caplog
):
    monkeypatch.setattr("app.metrics.system.MAX_AGE_S", 0)
    monkeypatch.setattr("app.metrics.system.NVIDIA_SMI_TIMEOUT_S", 0.2)
    nvidia_smi(script)
    monitor = SystemMonitor(LABELS, gpus=True)
    assert gpu_readings(monitor) == {}
    assert "MemoryUsed" in {reading.name for reading in monitor.read()}
    assert len(caplog.messages) == 1


def test_frequent_scrapes_share_one_measurement(nvidia_smi, tmp_path, monkeypatch):
    monkeypatch.setattr("app.metrics.system.MAX_AGE_S", 3600)
    nvidia_smi(f"echo run >> '{tmp_path}/runs'")
    monitor = SystemMonitor(LABELS, gpus=True)
    assert monitor.read() == monitor.read()
    assert (tmp_path / "runs").read_text() == "run\n"
