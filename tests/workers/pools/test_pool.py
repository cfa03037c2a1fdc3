"""Each transition and failure of a pool."""

import math

import anyio
import pytest

from tests.workers.pools.fakes import answer, error
from workers.errors import InvalidModel, QueueFull, SequenceLost, Unavailable
from workers.failures import LoadFailed
from workers.messages import InSequence

pytestmark = pytest.mark.anyio


async def test_one_worker_proves_the_code_before_the_others_load(rig):
    model = await rig.add(workers=0)
    model.slow_load = True
    model.pool.scale(3, 3)
    job = model.ask()
    await rig.advance()
    assert (model.status, model.states) == ("LOADING", ["LOADING"])
    model.slow_load = False
    await model.pool.wait_settled()
    assert (model.status, model.states, await answer(job)) == ("READY", ["READY"] * 3, "hi from first")


async def test_scaling_down_retires_an_idle_worker_before_a_busy_one(rig):
    model = await rig.ready(workers=3)
    job = await rig.hold(model)
    model.pool.scale(1, 1)
    await model.pool.wait_settled()
    assert [worker.jobs for worker in model.pool.workers] == [[job]]


async def test_scaled_to_zero_it_refuses_new_requests_and_answers_those_it_has(rig):
    model = await rig.ready()
    jobs = [await rig.hold(model), model.ask()]
    model.pool.scale(0, 0)
    with pytest.raises(Unavailable, match="zero workers"):
        model.ask()
    model.holding = False
    await model.pool.wait_settled()
    assert [await answer(job) for job in jobs] == ["hold from first", "hi from first"]
    assert (model.status, model.states, model.pool.target, model.loads) == ("IDLE", [], 0, 1)


async def test_scaled_to_zero_it_keeps_its_requests_through_a_restart_backoff(rig):
    model = await rig.add(workers=0)
    model.deaths_after_load = 2  # The second starts a pause.
    model.pool.scale(1, 1)
    job = model.ask()
    model.pool.scale(0, 0)
    await rig.until(lambda: model.pool.restarts == 2)
    await rig.advance(0.5)
    assert (job.done, model.loads) == (False, 2)
    await rig.advance(0.5)
    assert await answer(job) == "hi from first"


async def test_a_full_queue_refuses_and_a_client_that_leaves_frees_its_place(rig):
    model = await rig.ready(queue_size=1)
    await rig.hold(model)
    waiting = model.ask("left")
    with pytest.raises(QueueFull, match="full at 1"):
        model.ask()
    with anyio.move_on_after(0):
        await waiting.next_reply()
    job, model.holding = model.ask(), False
    await answer(job)
    assert model.batches == [["hold"], ["hi"]]


async def test_a_first_load_backs_off_gives_up_and_is_tried_again_by_scaling(rig):
    model = await rig.add(workers=0)
    model.broken = True
    model.pool.scale(1, 1)
    assert "503 Model m/1.0 failed to load (OSError)" in await error(model.ask())
    for failures, pause_s in (2, 1), (3, 2), (4, 4):
        await rig.until(lambda failures=failures: len(model.pool.failures) == failures)
        await rig.advance(pause_s - 0.25)
        assert model.loads == failures
        await rig.advance(0.25)
    await rig.until(lambda: math.isinf(model.pool.next_try))
    with pytest.raises(LoadFailed, match="the weights are away"):
        await model.pool.wait_settled()
    assert (model.status, model.loads) == ("FAILED", 5)
    model.broken = False
    model.pool.scale(1, 1)
    assert await answer(model.ask()) == "hi from first"


async def test_a_model_that_has_served_is_never_given_up_on(rig):
    model = await rig.ready()
    model.broken = True
    assert (await error(model.ask("die"))).startswith("500 Worker died")
    while model.loads < 9:
        await rig.advance(60)
    await rig.until(lambda: not model.states)
    model.broken = False
    await rig.advance(60)
    await rig.until(lambda: model.status == "READY")
    assert model.pool.restarts == 1


async def test_a_load_has_a_deadline_and_its_failure_says_where_it_hung(rig):
    model = await rig.add(workers=0, startup_timeout_s=30)
    model.slow_load = True
    model.pool.scale(1, 1)
    job = model.ask()
    await rig.until(lambda: model.loads)
    await rig.advance(29)
    assert not job.done
    await rig.advance(1)
    assert "failed to load (Timeout)" in await error(job)
    assert model.pool.failures[0].location == "handler.py:7"


async def test_an_overdue_batch_fails_and_the_next_request_gets_a_new_worker(rig):
    model = await rig.ready(response_timeout_s=10)
    hung, behind = await rig.hold(model), model.ask()
    await rig.advance(9)
    assert not hung.done
    await rig.advance(1)
    assert "504 Model m/1.0 did not answer within its responseTimeout (10 s)" in await error(hung)
    assert (await answer(behind), model.loads, model.pool.restarts) == ("hi from first", 2, 1)


async def test_a_request_waits_no_longer_than_its_client_allows(rig):
    model = await rig.ready(client_timeout_ms=500)
    running, waiting = await rig.hold(model), model.ask()
    await rig.advance(0.6)
    assert "clientTimeoutInMills (500 ms)" in await error(waiting) and not running.done


@pytest.mark.parametrize("bad", ["raise", "die"])
@pytest.mark.parametrize("split", [True, False])
async def test_a_bad_request_fails_alone_only_if_batches_may_be_split(rig, bad, split):
    model = await rig.ready(batch_size=4, split_failed_batches=split)
    await rig.hold(model)
    jobs, model.holding = [model.ask(text) for text in ("a", bad, "c", "d")], False
    await rig.until(lambda: all(job.done for job in jobs))
    assert [job.error is None for job in jobs] == [split, False, split, split]


async def test_a_recycled_worker_serves_until_its_replacement_is_ready(rig):
    model = await rig.ready(recycle_after_requests=2)
    model.slow_load = True
    for _ in range(3):
        await answer(model.ask())
    assert model.states == ["READY", "LOADING"]
    model.slow_load = False
    await model.pool.wait_settled()
    assert (model.states, model.loads, model.pool.restarts) == (["READY"], 2, 0)


async def test_a_reload_changes_the_description_when_it_changes_the_answers(rig):
    model = await rig.ready()
    model.slow_load = True
    await rig.reload(model, "second")
    assert (await answer(model.ask()), model.pool.description.entry) == ("hi from first", "first")
    model.slow_load = False
    await model.pool.wait_settled()
    assert (await answer(model.ask()), model.pool.description.entry) == ("hi from second", "second")


async def test_after_a_bad_edit_the_old_code_serves_and_the_new_is_not_retried(rig):
    model = await rig.ready()
    model.broken = True
    await rig.reload(model, "second")
    with pytest.raises(LoadFailed):
        await model.pool.wait_settled()
    await rig.advance(100)
    assert (await answer(model.ask()), model.pool.description.entry, model.loads) == (
        "hi from first",
        "first",
        2,
    )
    with pytest.raises(InvalidModel, match="sequenceBatching"):
        await rig.reload(model, "third", sequence_batching=True)


@pytest.mark.parametrize("for_good", [True, False])
async def test_new_code_returns_to_a_thread_unless_the_move_was_for_good(rig, for_good):
    model = await rig.add(workers=0, isolation="auto")
    assert model.pool.move("it was asked to", for_good=for_good) and not model.pool.move("again")
    model.pool.scale(1, 1)
    await model.pool.wait_settled()
    assert model.pool.workers[0].placement == ("process", "it was asked to")
    model.pool.scale(0, 0)
    await rig.reload(model, "second")
    assert model.pool.builder.placement.in_server is not for_good


async def test_a_sequence_ends_when_idle_and_is_lost_with_its_worker(rig):
    model = await rig.add(sequence_batching=True, sequence_max_idle_ms=5000)
    await answer(model.ask(sequence=InSequence(b"a")))
    with pytest.raises(Unavailable, match="maxNumSequence"):
        model.ask(sequence=InSequence(b"b"))
    await rig.advance(6)
    await error(model.ask("die", sequence=InSequence(b"b")))
    with pytest.raises(SequenceLost, match="state is gone"):
        model.ask(sequence=InSequence(b"b"))


async def test_removal_waits_for_requests_up_to_its_limit(rig):
    model = await rig.ready()
    jobs = [await rig.hold(model), model.ask()]
    await rig.manager.remove(model.pool, 0)
    assert ["was unregistered" in await error(job) for job in jobs] == [True, True]
    assert (rig.manager.pools, rig.manager.running_threads) == ([], 0)


async def test_with_a_fixed_target_of_zero_requests_wait_and_nothing_starts(rig):
    model, changes = await rig.add(workers=0), []
    model.pool.watch(lambda: changes.append(model.pool.backlog))
    model.pool.scale(2, 2, target=0)
    job = model.ask()
    await rig.advance(1)
    assert (model.loads, job.done, changes[-1]) == (0, False, 1)
    model.pool.scale(2, 2, target=1)
    assert (await answer(job), model.states) == ("hi from first", ["READY"])
