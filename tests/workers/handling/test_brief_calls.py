"""A flood of brief calls gets one torch thread, and no other work does."""

import math
import sys
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import pytest
import torch

from workers.handling import brief_calls, handler
from workers.handling.brief_calls import PAUSE_S, SAMPLE_CALLS, BriefCalls
from workers.messages import Request
from workers.spec import ModelSpec

SHARE = 4
TINY = {1: 0.0005, SHARE: 0.0005}  # A call's seconds, by the number of threads.


@pytest.fixture
def spec(tmp_path):
    return ModelSpec(name="m", version="1.0", model_dir=tmp_path, handler="handler.py")


@pytest.fixture
def run(monkeypatch):
    """Makes calls on a fake clock, and gives the number of threads that each got."""
    now = [0.0]
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.setattr(brief_calls, "sys", SimpleNamespace(modules={"torch": sys}))
    clocks = SimpleNamespace(**dict.fromkeys(["monotonic", "thread_time", "process_time"], lambda: now[0]))
    monkeypatch.setattr(brief_calls, "time", clocks)

    def run(calls, seconds, count=2 * SAMPLE_CALLS, idle_s=0.004):
        given = []
        for _ in range(count):
            now[0] += idle_s
            given.append(threads := calls.begin(SHARE))
            now[0] += seconds[threads]
            calls.end(seconds[threads])
        return given

    return run


@pytest.fixture
def calls(spec, run):
    return BriefCalls(spec, "cpu", own_process=True)


def test_a_flood_of_brief_calls_keeps_one_thread(calls, run):
    assert run(calls, TINY, 1 + SAMPLE_CALLS + 5000) == [SHARE] * (1 + SAMPLE_CALLS) + [1] * 5000


def test_a_call_after_a_pause_gets_every_thread(calls, run):
    assert set(run(calls, TINY, idle_s=2 * PAUSE_S)) == {SHARE}
    assert run(calls, TINY)[-1] == 1
    assert run(calls, TINY, 1, idle_s=2 * PAUSE_S) + run(calls, TINY, 1) == [SHARE, 1]


def test_a_model_with_longer_calls_is_never_tried_on_one_thread(calls, run):
    assert set(run(calls, {SHARE: 0.003}, 1000)) == {SHARE}


def test_a_worker_that_is_mostly_busy_is_never_tried_on_one_thread(calls, run):
    assert set(run(calls, TINY, 1000, idle_s=0.0004)) == {SHARE}


@pytest.mark.parametrize("slower", [1.5, 2, 4])
def test_a_brief_model_that_needs_its_threads_loses_next_to_nothing(calls, run, slower):
    seconds = {1: 0.001 * slower, SHARE: 0.001}
    given = run(calls, seconds, 20_000)
    assert 1 in given and sum(seconds[threads] for threads in given) < 1.03 * 20


def test_only_the_first_long_call_among_brief_ones_runs_on_one_thread(calls, run):
    long_calls = [(run(calls, TINY), run(calls, {1: 4, SHARE: 1}, 1))[1] for _ in range(20)]
    assert long_calls == [[1]] + [[SHARE]] * 19


def test_one_thread_is_tried_again_after_bad_luck(calls, run):
    run(calls, TINY)
    assert run(calls, {1: 0.03}, 1) + run(calls, TINY, 1) == [1, SHARE]
    assert run(calls, TINY, 5000)[-1] == 1


@pytest.mark.parametrize("settings", [{"torch_threads": SHARE}, {"optimize": "off"}, {"parallel_level": 2}])
def test_a_models_settings_keep_its_threads(spec, run, settings):
    assert set(run(BriefCalls(replace(spec, **settings), "cpu", own_process=True), TINY)) == {SHARE}


@pytest.mark.parametrize(("device", "own_process"), [("cuda:0", True), ("cpu", False)])
def test_a_gpu_worker_and_a_thread_worker_keep_their_threads(spec, run, device, own_process):
    assert set(run(BriefCalls(spec, device, own_process=own_process), TINY)) == {SHARE}


def test_omp_num_threads_is_obeyed(spec, run, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", str(SHARE))
    assert set(run(BriefCalls(spec, "cpu", own_process=True), TINY)) == {SHARE}


def test_a_model_that_may_be_compiled_keeps_its_threads(calls, run):
    brief_calls.sys.modules["torch._dynamo"] = sys
    assert set(run(calls, TINY)) == {SHARE}


@pytest.mark.parametrize(("own_choice", "counts"), [("", [2, 1, 2]), ("torch.set_num_threads(3)", [3, 3, 3])])
def test_a_handler_gets_the_count_unless_it_has_set_its_own(spec, monkeypatch, request, own_choice, counts):
    source = f"import torch\n{own_choice}\ndef handle(data, context): return [torch.get_num_threads()]"
    (file := spec.model_dir / f"counts_threads_{counts[0]}.py").write_text(source)
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    monkeypatch.syspath_prepend(spec.model_dir)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.setattr(handler, "_has_own_process", lambda: True)
    monkeypatch.setattr(handler.host, "keep_freed_memory", lambda: None)
    monkeypatch.setattr(brief_calls, "sys", SimpleNamespace(modules={"torch": torch}))
    # One call is a flood, and the first on one thread is too slow.
    limits = {"SAMPLE_CALLS": 1, "PAUSE_S": math.inf, "BRIEF_S": math.inf, "SLACK_S": -1, "NOISE": 0}
    for name, value in limits.items():
        monkeypatch.setattr(brief_calls, name, value)
    loaded = handler.Handler(replace(spec, handler=file.name), "cpu", None)
    assert loaded.load(2).fault is None
    assert [int(loaded.run([Request("r", [])], None, 2).results[0].body) for _ in counts] == counts
