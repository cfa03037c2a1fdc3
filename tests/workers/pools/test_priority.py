"""Online requests go first, and low-priority ones are neither dropped nor starved."""

import anyio
import pytest

from tests.workers.pools.fakes import BUDGET, answer
from workers.errors import BadRequest, QueueFull
from workers.policies.room import LOW_WAIT_S, QUIET_S, TURN_S

pytestmark = pytest.mark.anyio
OPTIONS = BUDGET
LOW = {"low_priority": True}


async def answers(*jobs):
    return [(await answer(job)).removesuffix(" from first") for job in jobs]


async def rivals(rig, **options):
    """Only one of them fits, and the second is awake."""
    return [await rig.ready(name, lazy=True, mb=200, **options) for name in ("bulk", "chat")]


async def test_each_class_has_its_own_room_and_its_own_batches(rig):
    model = await rig.ready(queue_size=3, batch_size=2)
    await rig.hold(model, **LOW)
    jobs = [model.ask("shadow", background=True, **LOW), *(model.ask(name, **LOW) for name in "abc")]
    with pytest.raises(QueueFull, match=r"low-priority queue of model m/1\.0 is full at 3"):
        model.ask(**LOW)
    jobs.append(model.ask("online"))
    assert (model.pool.backlog, model.pool.low_backlog) == (2, 3)
    assert not any(job.queue_s for job in jobs)
    model.holding = False
    await answers(*jobs)
    assert model.batches == [["hold"], ["online"], ["a", "b"], ["c"], ["shadow"]]


async def test_a_full_online_queue_takes_no_place_from_the_other_class(rig):
    model = await rig.ready(queue_size=1)
    await rig.hold(model)
    jobs = [model.ask("a", **LOW), model.ask("online")]
    with pytest.raises(QueueFull, match="The queue of model"):
        model.ask()
    model.holding = False
    assert await answers(*jobs) == ["a", "online"]


async def test_low_priority_requests_use_no_job_ticket(rig):
    model = await rig.add(refuse_when_busy=True)
    await model.pool.wait_settled()
    await rig.hold(model, **LOW)
    jobs = [model.ask("a", **LOW), model.ask("online")]
    with pytest.raises(QueueFull, match="useJobTicket"):
        model.ask()
    model.holding = False
    assert await answers(*jobs) == ["a", "online"]


async def test_only_online_requests_expire_in_the_queue(rig):
    model = await rig.ready(client_timeout_ms=1000)
    await rig.hold(model)
    low, online = model.ask("a", **LOW), model.ask()
    await rig.advance(2)
    assert online.error.status == 504
    model.holding = False
    assert await answers(low) == ["a"]


async def test_the_requests_of_a_dead_worker_run_again_behind_online_ones(rig):
    model = await rig.ready(batch_size=2, split_failed_batches=True)
    first = await rig.hold(model)
    low = [model.ask("die", **LOW), model.ask("a", **LOW)]
    model.slow_load, model.holding = True, False
    await answer(first)
    await rig.until(lambda: model.pool.restarts == 1)
    online, model.slow_load = model.ask("online"), False
    assert await answers(online, low[1]) == ["online", "a"]
    assert model.batches == [["hold"], ["die", "a"], ["online"], ["die"], ["a"]]


async def test_a_model_with_sequences_refuses_low_priority_by_name(rig):
    model = await rig.ready(sequence_batching=True, max_sequences=2)
    with pytest.raises(BadRequest, match="sequenceBatching, which cannot go with low priority"):
        model.ask(**LOW)
    assert await answers(model.ask()) == ["hi"]


async def test_those_that_wait_for_a_first_load_have_places_by_class(rig):
    model = await rig.add(lazy=True, queue_size=1)
    model.slow_load = True
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(lambda: model.pool.described(low=True))
        await rig.until(lambda: model.loads)
        with pytest.raises(QueueFull, match="low-priority"):
            await model.pool.described(low=True)
        model.slow_load = False
        assert (await model.pool.described()).entry == "first"


async def test_a_low_priority_request_wakes_a_model_and_keeps_it_awake(rig):
    model = await rig.ready(idle_timeout_s=1)
    await rig.advance(2)
    await rig.until(lambda: model.status == "SLEEPING")
    job = await rig.hold(model, **LOW)
    await rig.advance(2)
    assert model.status == "READY"
    model.holding = False
    assert await answers(job) == ["hold"]


async def test_a_backlog_gives_way_to_an_online_client_and_leaves_it_its_room_between_requests(rig):
    bulk, chat = await rivals(rig, startup_timeout_s=30)
    await rig.advance(QUIET_S)
    await rig.hold(bulk, **LOW)
    backlog = [bulk.ask(name, **LOW) for name in "ab"]
    await rig.advance(LOW_WAIT_S + 1)
    online = chat.ask()
    await rig.until(lambda: not bulk.pool.target)
    bulk.holding = False
    await answer(online)
    for _ in range(4):  # This outlasts the time for which an online request waits for room.
        await rig.advance(QUIET_S - 1)
        await answer(chat.ask())
    assert bulk.batches == [["hold"]] and chat.loads == 2
    await rig.advance(QUIET_S)
    assert await answers(*backlog) == ["a", "b"]


async def test_a_backlog_gets_a_whole_turn_beside_a_model_that_is_always_in_use(rig):
    bulk, chat = await rivals(rig)
    job = bulk.ask("hold", **LOW)
    for _ in range(int(LOW_WAIT_S // TURN_S) - 1):
        await answer(chat.ask())
        await rig.advance(TURN_S)
    await answer(chat.ask())
    assert not bulk.batches
    await rig.advance(TURN_S + 1)
    await rig.until(lambda: bulk.batches)
    online = chat.ask()
    await rig.advance(TURN_S - 1)
    assert bulk.pool.target == 1
    await rig.advance(2)
    await rig.until(lambda: not bulk.pool.target)
    bulk.holding = False
    assert await answers(job, online) == ["hold", "hi"]
