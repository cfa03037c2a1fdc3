"""Which class the queue gives a worker next, for each executor. The test is the worker's thread."""

import types
from pathlib import Path

import pytest

from workers import clock
from workers.description import Description
from workers.handling.modes import choose_mode
from workers.job import Job
from workers.messages import Reply, Request
from workers.outcome import Outcome
from workers.scheduling.in_flight import InFlightBatches, Steps
from workers.scheduling.queue import LOW_TURN_AFTER_S, BatchQueue
from workers.spec import Command, ModelSpec


class NothingToTake(Exception):
    pass


class Bench:
    """A queue and one worker. A wait with a limit only moves the clock."""

    notes = None

    def __init__(self, helpers=None, **options):
        options = {"max_batch_delay_ms": 0} | options
        self.spec = ModelSpec(name="m", model_dir=Path("/m"), handler="h.py", **options)
        mode = choose_mode(self.spec, Description(entry="", preprocess_workers=helpers))
        self.now, self.call_size = 0.0, mode.call_size
        self.queue = BatchQueue(self.spec, mode.call_size)
        self.queue._wait = self._wait
        self.pool, self.inbox = self, types.SimpleNamespace(post=lambda call, *args: call(*args))
        self.in_flight = (Steps if mode.executor == "stepped" else InFlightBatches)(self, mode)

    def put(self, names):
        """Small letters have low priority."""
        for name in names:
            self.now += 1e-6
            self.queue.put(Job(Request(name, [], low_priority=name.islower()), self.queue.forget))

    def take(self):
        try:
            return "".join(request.id for request in next(iter(self.in_flight)).requests)
        except NothingToTake:
            return ""

    def finish(self, going_on=""):
        """End the oldest batch."""
        batch = self.in_flight.batches[0]
        batch.finish(Outcome([Reply(b"", more=request.id in going_on) for request in batch.requests]))

    def run(self, seconds=0, meanwhile=""):
        taken = self.take()
        self.put(meanwhile)
        self.now += seconds
        self.finish()
        return taken

    def should_stop(self):
        return False

    def on_outcome(self, worker, jobs, outcome):
        for job, reply in zip(jobs, outcome.results, strict=True):
            job.deliver(reply)

    def _wait(self, seconds):
        if seconds is None:
            raise NothingToTake
        self.now += seconds + 1e-9


@pytest.fixture
def make(monkeypatch):
    def make(**options):
        bench = Bench(**options)
        monkeypatch.setattr(clock, "now", lambda: bench.now)
        return bench

    return make


def test_under_endless_online_load_an_old_backlog_gets_one_batch_in_each_turn(make):
    bench = make()
    bench.put("abc")
    bench.now += 3600
    bench.put("XX")
    order = ""
    for _ in range(12):
        order += (taken := bench.run(LOW_TURN_AFTER_S / 2.5))
        bench.put("X" * (taken == "X"))
    assert order == "XXXaXXXbXXXc"


def test_no_online_request_waits_for_two_low_priority_batches(make):
    bench = make()
    bench.put("abc")
    assert bench.run(60, meanwhile="PQR") == "a"
    assert "".join(bench.run(60, meanwhile="X") for _ in range(5)) == "PQRbX"


@pytest.mark.parametrize("seconds", [0, 60])
def test_a_lone_online_client_waits_only_for_the_batch_that_is_running(make, seconds):
    bench = make()
    bench.put("abcd")
    assert "".join(bench.run(seconds, meanwhile="X") + bench.run(seconds) for _ in range(3)) == "aXbXcX"


def test_a_lone_online_client_pays_the_batch_delay_once_whatever_the_backlog_does(make):
    bench, waits = make(batch_size=4, max_batch_delay_ms=100), []
    for _ in range(3):
        bench.put("abcdeX")
        asked = bench.now
        assert bench.run() == "X"
        waits.append(round(bench.now - asked, 3))
        assert len(bench.run()) == 4
    assert waits == [0.1, 0, 0]


def test_helpers_get_no_low_priority_batch_that_an_online_one_would_wait_behind(make):
    bench = make(helpers=2)
    bench.put("abc")
    assert [bench.take(), bench.take()] == ["a", ""]
    bench.put("XY")
    assert [bench.take(), bench.take()] == ["X", "Y"]
    bench.finish()
    bench.put("Z")
    assert [bench.take(), bench.take()] == ["Z", ""]
    bench.now += LOW_TURN_AFTER_S + 1  # The worker has not been empty in all that time.
    bench.finish()
    assert [bench.take(), bench.take()] == ["b", ""]


def test_async_calls_leave_room_for_online_ones(make):
    bench = make(async_handler=True, async_batching=True, batch_size=4)
    bench.put("abcde")
    assert [bench.take() for _ in range(4)] == ["a", "b", "c", ""]
    bench.put("X")
    assert bench.take() == "X"
    bench.finish()
    assert bench.take() == "d"


def test_steps_leave_room_for_online_requests(make):
    bench = make(continuous_batching=True, batch_size=4)
    bench.put("abcde")
    steps = []
    for arriving, going_on in ("", "abc"), ("X", "abc"), ("", "bcX"), ("", ""):
        steps.append(bench.take())
        bench.put(arriving)
        bench.finish(going_on)
    assert steps == ["abc", "abc", "abcX", "bcXd"]


@pytest.mark.parametrize(
    ("command", "variables", "slots"),
    [
        ("/bin/llama-server -m m.gguf", {}, 3),
        ("llama-server --parallel 16", {"LLAMA_ARG_N_PARALLEL": "8"}, 12),
        ("llama-server", {"LLAMA_ARG_N_PARALLEL": "8"}, 6),
        ("llama-server -np 1", {}, 1),
        ("vllm serve --max-num-seqs=64", {}, 48),
        ("vllm serve --tensor-parallel-size 2", {}, 192),
    ],
)
def test_an_engine_keeps_some_of_its_own_slots_for_online_requests(make, command, variables, slots):
    bench = make(command=Command(tuple(command.split()), variables, Path("/")), async_handler=True)
    bench.put("a" * 256)
    assert len(list(iter(bench.take, ""))) == slots
