"""The batch queue and its policy: no job is lost, doubled or starved."""

import threading
import types
from pathlib import Path
from unittest import mock

from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from workers import clock
from workers.job import Job
from workers.messages import Field, Reply, Request
from workers.scheduling.queue import BatchQueue, ClientCount, choose_by_size
from workers.spec import ModelSpec

SIZES = st.sampled_from([0, 1, 10, 12, 1000])


def make_queue(**options):
    return BatchQueue(ModelSpec(name="m", model_dir=Path("/m"), handler="h.py", **options))


def make_job(queue, size=0, alone=False):
    return Job(
        Request("id", [Field("body", bytes(size))], operation="explain" if alone else "predict"), queue.forget
    )


class Clock:
    """Stands in for time and for the queue's condition, so that a wait just moves the clock."""

    now = 0.0

    def wait(self, seconds=None):
        assert seconds is not None, "a worker slept without limit while jobs were waiting"
        self.now += seconds + 1e-9

    def notify(self):
        pass


class QueueMachine(RuleBasedStateMachine):
    @initialize(
        batch_size=st.integers(1, 4),
        max_batch_delay_ms=st.sampled_from([0, 100]),
        client_timeout_ms=st.sampled_from([0, 0, 150]),
        strict_batch_delay=st.booleans(),
        batch_by_size=st.booleans(),
    )
    def start(self, **options):
        self.options = types.SimpleNamespace(**options)
        self.queue, self.clock = make_queue(**options), Clock()
        self.queue._changed = self.clock
        self.waiting, self.running = [], []

    @rule(arrivals=st.lists(st.tuples(SIZES, st.sampled_from([False] * 4 + [True])), min_size=1, max_size=6))
    def put(self, arrivals):
        for size, alone in arrivals:
            self.waiting.append(job := make_job(self.queue, size, alone))
            job.arrived = self.clock.now
            self.queue.put(job)

    @rule(seconds=st.sampled_from([0.01, 0.2]))
    def pass_time(self, seconds):
        self.clock.now += seconds
        self.expire()

    @precondition(lambda self: self.waiting)
    @rule()
    def take(self):
        oldest, asked = self.waiting[0], self.clock.now
        with mock.patch.object(clock, "now", lambda: self.clock.now):
            batch = self.queue.take(lambda: False, types.SimpleNamespace(call_size=self.options.batch_size))
        assert batch[0] is oldest, "the oldest job always leaves, so none starves"
        assert batch == [job for job in self.waiting if job in batch], "each once, and in order"
        assert len(batch) <= (1 if any(job.request.alone for job in batch) else self.options.batch_size)
        assert self.clock.now <= max(asked, oldest.arrived + self.options.max_batch_delay_ms / 1000) + 1e-6
        self.waiting = [job for job in self.waiting if job not in batch]
        self.running.append(batch)

    @precondition(lambda self: self.running)
    @rule()
    def answer(self):
        for job in self.running.pop(0):
            job.deliver(Reply(b""))

    @precondition(lambda self: self.running)
    @rule()
    def put_back(self):
        self.queue.put_back(batch := self.running.pop())
        self.waiting[:0] = [job for job in batch if not job.done]
        self.expire()

    @precondition(lambda self: self.queue.unanswered)
    @rule(data=st.data())
    def abandon(self, data):
        jobs = self.waiting + [job for batch in self.running for job in batch]
        jobs[data.draw(st.integers(0, len(jobs) - 1))].abandon()
        self.waiting = [job for job in self.waiting if not job.done]
        self.expire()

    def expire(self):
        for job in self.queue.pop_expired(self.clock.now):
            assert self.clock.now - job.arrived > self.options.client_timeout_ms / 1000 > 0
            self.waiting.remove(job)
            job.abandon()

    @invariant()
    def every_job_is_in_one_place(self):
        assert self.queue.waiting() == self.waiting
        running = {job for batch in self.running for job in batch if not job.done}
        assert self.queue.unanswered == {*self.waiting, *running}


TestQueue = QueueMachine.TestCase
TestQueue.settings = settings(max_examples=60, stateful_step_count=30)


@given(st.lists(st.integers(0, 10**7), min_size=1), st.integers(1, 8))
def test_a_batch_chosen_by_size_is_full_in_order_and_has_the_oldest(sizes, limit):
    chosen = choose_by_size(sizes, limit)
    assert chosen[0] == 0 and chosen == sorted(set(chosen)) and len(chosen) == min(limit, len(sizes))


def test_similar_sizes_go_together():
    assert choose_by_size([10, 1000, 12, 900, 9, 11], 3) == [0, 2, 4]


def test_a_lone_client_waits_once_and_waiting_returns_with_more_clients():
    learning, strict = ClientCount(strict=False), ClientCount(strict=True)
    assert learning.expects_more(1)
    for each in learning, strict:
        each.waited_out(1)
        each.arrived(1)
    assert not learning.expects_more(1) and strict.expects_more(1)
    learning.arrived(2)
    assert learning.expects_more(2)


@settings(max_examples=20)
@given(st.integers(1, 4), st.integers(1, 8), st.lists(SIZES, min_size=1, max_size=200))
def test_real_threads_take_each_job_once_and_miss_no_wake_up(workers, batch_size, sizes):
    queue, taken = make_queue(batch_size=batch_size, max_batch_delay_ms=1), []
    finished = threading.Event()

    def work():
        while batch := queue.take(finished.is_set, types.SimpleNamespace(call_size=batch_size)):
            taken.extend(batch)
            if len(taken) >= len(sizes):
                finished.set()

    threads = [threading.Thread(target=work, daemon=True) for _ in range(workers)]
    for thread in threads:
        thread.start()
    for job in (jobs := [make_job(queue, size) for size in sizes]):
        queue.put(job)
    assert finished.wait(30)
    queue.wake_all()
    for thread in threads:
        thread.join()
    assert sorted(map(id, taken)) == sorted(map(id, jobs))


def test_a_background_job_that_was_put_back_shares_no_batch_with_clients():
    queue, worker = make_queue(batch_size=4, max_batch_delay_ms=0), types.SimpleNamespace(call_size=4)
    copy, first, second = (make_job(queue) for _ in range(3))
    copy.request.background = True
    queue.put(first)
    queue.put_back([copy])
    queue.put(second)
    assert queue.take(lambda: False, worker) == [first, second]
    assert queue.take(lambda: False, worker) == [copy]
