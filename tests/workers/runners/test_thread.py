"""The event loop interrupts a runner while the runner's own thread goes on."""

from concurrent.futures import ThreadPoolExecutor

from workers.handling.modules import PrivateModules
from workers.placement.scan import ScannedCode
from workers.runners.load_lock import load_lock
from workers.runners.thread import ThreadRunner
from workers.spec import ModelSpec


def test_a_runner_may_close_in_the_middle_of_its_interruption(tmp_path, monkeypatch):
    spec = ModelSpec(name="m", model_dir=tmp_path, handler="handler.py")
    runner = ThreadRunner(
        spec, ScannedCode(), at_startup=True, on_start=bool, on_connection=bool, on_death=bool
    )
    reports = []
    with ThreadPoolExecutor(1) as own_thread:
        assert own_thread.submit(runner.start).result() is None and load_lock.holds(runner)
        monkeypatch.setattr(PrivateModules, "hide", lambda self: own_thread.submit(runner.close).result())
        runner.interrupt(lambda *report: reports.append(report))
    assert len(reports) == 1 and not load_lock.holds(runner)
