"""Who is blamed for a stall, on a clock that only the test moves."""

import time
from types import SimpleNamespace

import pytest

from workers import clock
from workers.pools import gil
from workers.pools.monitor import CrashMonitor, GilSample

NOTHING, LOCKED_OUT = GilSample(0.0, frozenset()), GilSample(3.8, frozenset())


class BusyWorker:
    """A thread that has been in one batch from the start."""

    busy, loaded, cpu_clock = True, True, None
    spec, runner = SimpleNamespace(label="m/1.0"), SimpleNamespace(shares_gil=True)
    thread = SimpleNamespace(native_id=1)
    in_flight = SimpleNamespace(last_batch_times=(0.0, 0.0), batches=[SimpleNamespace(started=0.0)])


@pytest.mark.parametrize(
    ("ticks", "blamed"),
    [
        pytest.param([(0, NOTHING), (4, LOCKED_OUT)], [0, 1], id="a stall between two beats"),
        pytest.param([(0, LOCKED_OUT), (4, NOTHING)], [0, 1], id="a stall that begins inside a beat"),
        pytest.param([(0, NOTHING), (4, NOTHING)], [0, 0], id="a pause"),
        pytest.param([(4, LOCKED_OUT), (4, NOTHING)], [1, 0], id="a pause after a stall"),
    ],
)
def test_a_thread_is_blamed_for_a_stall_and_not_for_a_pause(monkeypatch, ticks, blamed):
    times = SimpleNamespace(monotonic=lambda: now, thread_time=float, perf_counter=time.perf_counter)
    monkeypatch.setattr(gil, "time", times)
    now, monitor, found = 0.0, CrashMonitor(), []
    detector = gil.StallDetector(monitor)
    for late_s, sample in ticks:
        now += clock.TICK_S + late_s
        monitor.beat = lambda busy, sample=sample: sample
        found.append(len(detector.check([BusyWorker()])[1]))
    assert found == blamed
