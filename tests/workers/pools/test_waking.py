"""Sleeping, waking, autoscaling and the description, with no memory budget."""

import anyio
import pytest

from app.service.health import can_answer, is_healthy
from tests.workers.pools.fakes import answer, error
from workers.errors import Unavailable

pytestmark = pytest.mark.anyio


async def asleep(rig, **options):
    model = await rig.ready(idle_timeout_s=10, **options)
    await rig.advance(11)
    await rig.until(lambda: not model.states)
    return model


async def test_a_model_sleeps_when_idle_and_not_while_busy(rig):
    model = await rig.ready(idle_timeout_s=10)
    job = await rig.hold(model)
    await rig.advance(50)
    model.holding = False
    await answer(job)
    await rig.advance(9)
    assert model.status == "READY"
    await rig.advance(1)
    assert model.status == "SLEEPING" and can_answer(model.pool)
    assert (await answer(model.ask()), model.loads) == ("hi from first", 2)


@pytest.mark.parametrize("packed", [True, False])
@pytest.mark.parametrize("removed", [True, False])
async def test_a_first_request_is_answered_if_the_model_goes_straight_after_it(rig, packed, removed):
    model = await rig.add(lazy=True, packed=packed)
    job = model.ask()
    if removed:
        await rig.manager.remove(model.pool, 100)
    else:
        model.pool.scale(0, 0)
        await model.pool.wait_settled()
    assert (await answer(job), model.status, model.states) == ("hi from first", "IDLE", [])


async def test_a_failed_wake_is_tried_again_by_a_request_after_its_backoff(rig):
    model = await asleep(rig)
    model.broken = True
    for _ in range(2):
        assert "failed to load (OSError)" in await error(model.ask())
    model.broken = False
    with pytest.raises(Unavailable, match="failed to load"):
        model.ask()
    await rig.advance(1)
    assert await answer(model.ask()) == "hi from first"


async def test_a_failed_wake_is_tried_again_with_no_request_and_stays_healthy_meanwhile(rig):
    model = await asleep(rig)
    model.broken = True
    await error(model.ask())
    await rig.advance(5)
    await rig.until(lambda: len(model.pool.failures) == 2)
    model.broken, model.slow_load = False, True
    await rig.advance(6)
    assert (model.status, model.states, is_healthy(model.pool)) == ("FAILED", ["LOADING"], True)
    model.slow_load = False
    await rig.until(lambda: model.status == "READY")


async def test_a_description_wakes_the_model_once_and_is_kept_while_it_sleeps(rig):
    model = await rig.add(lazy=True, packed=True, idle_timeout_s=10)
    assert model.pool.description is None
    assert (await model.pool.described()).entry == "first"
    await rig.advance(11)
    assert ((await model.pool.described()).entry, model.status, model.loads) == ("first", "SLEEPING", 1)


async def test_a_reload_while_asleep_leaves_no_stale_description(rig):
    model = await asleep(rig)
    await rig.reload(model, "second")
    assert (model.pool.description, model.pool.size) == (None, None)
    assert (await model.pool.described()).entry == "second"


async def test_a_description_does_not_wait_for_the_second_worker(rig):
    model = await rig.add(workers=2, lazy=True)
    model.pool.watch(lambda: setattr(model, "slow_load", model.pool.has_loaded))
    await model.pool.described()
    assert model.states[0] == "READY" and len(model.states) == 2


async def test_a_description_is_refused_as_a_request_is(rig):
    model = await rig.add(lazy=True, queue_size=1)
    model.broken = True
    with pytest.raises(Unavailable, match="failed to load"):
        await model.pool.described()
    model.broken, model.slow_load = False, True
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(model.pool.described)
        await rig.until(lambda: model.loads == 2)
        with pytest.raises(Unavailable, match="1 requests are already waiting"):
            await model.pool.described()
        tasks.cancel_scope.cancel()
    model.pool.scale(0, 0)
    with pytest.raises(Unavailable, match="zero workers"):
        await model.pool.described()


async def test_workers_come_with_a_queue_and_go_without_one(rig):
    model = await rig.ready(autoscale=True, scale_down_after_s=20)
    model.pool.scale(0, 2)
    jobs = [model.ask("hold") for _ in range(4)]
    for _ in range(3):
        await rig.advance(4)
    assert model.pool.target == 2
    model.holding = False
    await rig.until(lambda: all(job.done for job in jobs))
    for _ in range(5):
        await rig.advance(20)
    assert model.status == "SLEEPING"
