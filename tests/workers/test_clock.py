"""The clock leaves out the time for which the process stood still."""

import time
from types import SimpleNamespace

import anyio
import pytest

from workers import clock


@pytest.fixture
def machine(monkeypatch):
    monkeypatch.setattr(clock, "_state", (0.0, float("inf")))
    monkeypatch.setattr(clock, "time", machine := SimpleNamespace(now=100.0))
    machine.monotonic = lambda: machine.now
    return machine


def test_a_pause_is_left_out_even_for_whoever_looks_before_the_next_tick(machine):
    clock.tick()
    machine.now += 60
    assert clock.now() == 100 + clock.MAX_GAP_S
    assert clock.tick() == 60 - clock.MAX_GAP_S
    machine.now += 0.125
    assert clock.now() == 100.125 + clock.MAX_GAP_S
    assert clock.to_monotonic(clock.now() + 5) == machine.now + 5
    assert clock.from_monotonic(machine.now + 5) == clock.now() + 5


def test_it_runs_freely_when_nothing_ticks_it(machine):
    clock.tick()
    clock.tick(last=True)
    machine.now += 60
    assert clock.now() == 160


@pytest.mark.anyio
async def test_a_timeout_outlasts_a_pause_and_then_ends(monkeypatch):
    monkeypatch.setattr(clock, "_state", (0.0, float("inf")))
    monkeypatch.setattr(clock, "MAX_GAP_S", 0.01)
    clock.tick()
    survived = False
    with pytest.raises(TimeoutError), clock.fail_after(0.1):
        time.sleep(0.15)  # This is the pause itself.
        await anyio.sleep(0.01)
        survived = True
        clock.tick(last=True)
        await anyio.sleep_forever()
    assert survived
