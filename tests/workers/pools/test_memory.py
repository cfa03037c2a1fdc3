"""Models that compete for a budget which holds two of them: clients, calls between models, and shadows."""

import anyio
import pytest

from tests.workers.pools.fakes import BUDGET, answer, error
from workers.errors import Preempted, Unavailable
from workers.messages import InSequence, Request

pytestmark = pytest.mark.anyio
OPTIONS = BUDGET


async def lazy(rig, *names, **options):
    """Each has been measured, and the last two are awake."""
    return [await rig.ready(name, lazy=True, **options) for name in names]


def statuses(*models):
    return " ".join(model.status for model in models)


async def test_the_least_recently_used_idle_model_makes_room(rig):
    a, b, c = await lazy(rig, "a", "b", "c")
    await answer(b.ask())
    await answer(a.ask())
    assert statuses(a, b, c) == "READY READY SLEEPING"


async def test_the_wait_for_room_has_a_limit_for_requests_and_management_calls(rig):
    late, a, b = await lazy(rig, "late", "a", "b", startup_timeout_s=30)
    await rig.hold(a), await rig.hold(b)
    job = late.ask()
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(rig.advance, 31)
        with pytest.raises(Unavailable, match="found no room"):
            await late.pool.claim_workers()
    assert "503 Model late/1.0 found no room within its startupTimeout (30 s)" in await error(job)
    assert statuses(late, a, b) == "SLEEPING READY READY"


async def test_a_model_that_is_never_idle_gives_way_to_an_older_request_and_loses_none(rig):
    (rare,) = await lazy(rig, "rare", mb=200)
    (popular,) = await lazy(rig, "popular", mb=200)
    first, waiter = await rig.hold(popular), rare.ask()
    await rig.advance(1)
    later = [popular.ask("hold"), popular.ask()]
    await rig.advance(5)
    assert popular.pool.target == 1  # It owes an answer to a request that is older still.
    first.abandon()
    await rig.until(lambda: popular.pool.target == 0)
    popular.holding = False
    assert [await answer(job) for job in (waiter, *later)] == [
        "hi from first",
        "hold from first",
        "hi from first",
    ]


async def test_a_model_that_can_never_fit_is_loaded_once(rig):
    model = await rig.add(mb=300, lazy=True)
    assert "can never fit: it needs 300 MB of memory, and model_memory is 250 MB" in await error(model.ask())
    await rig.advance(100)
    assert (model.status, model.loads) == ("FAILED", 1)


async def test_a_model_that_grows_puts_an_idle_one_to_sleep(rig):
    idle, growing = await lazy(rig, "idle", "growing")
    growing.mb = 200
    await rig.hold(growing)
    await rig.advance(3)
    await rig.until(lambda: statuses(idle, growing) == "SLEEPING READY")


async def test_an_unasked_retry_takes_no_room_and_leaves_the_try_to_the_next_request(rig):
    failing, *_ = await lazy(rig, "failing", "a", "b")
    failing.broken = True
    await error(failing.ask())
    failing.broken = False
    others = await lazy(rig, "c", "d")
    await rig.advance(10)
    assert statuses(failing, *others) == "SLEEPING READY READY"


# Calls between models. A caller holds a request while the test makes its call for it.


async def test_a_call_that_cannot_fit_beside_its_caller_is_refused_at_once(rig):
    (called,) = await lazy(rig, "called", mb=200)
    (caller,) = await lazy(rig, "caller")
    await rig.hold(caller)
    client = called.ask()
    message = await error(called.ask(callers=("caller/1.0",)))
    assert "503 Model called/1.0 cannot fit beside the models that call it: it needs 200 MB" in message
    caller.holding = False
    assert await answer(client) == "hi from first"


@pytest.mark.parametrize("second", ["x", "y"])
async def test_of_two_callers_that_hold_all_the_room_the_later_is_refused(rig, second):
    _, _, a, b = await lazy(rig, "x", "y", "a", "b")
    await rig.hold(a), await rig.hold(b)
    earlier = rig.models["x"].ask(callers=("a/1.0",))
    await rig.advance(1)
    assert not earlier.done  # b may finish, and make room.
    assert "cannot fit" in await error(rig.models[second].ask(callers=("b/1.0",)))
    b.holding = False
    assert await answer(earlier) == "hi from first"


async def test_every_model_in_a_chain_counts_even_if_it_passes_through_another_process(rig):
    called, a, b = await lazy(rig, "called", "a", "b")
    await rig.hold(a), await rig.hold(b)
    assert "cannot fit" in await error(called.ask(callers=("a/1.0", "elsewhere/1.0", "b/1.0")))


async def test_a_model_that_queues_behind_a_caller_holds_its_room_too(rig):
    called, a, b = await lazy(rig, "called", "a", "b")
    await rig.hold(a), await rig.hold(b)
    b.ask(callers=("a/1.0",))
    assert "cannot fit" in await error(called.ask(callers=("b/1.0",)))


async def test_a_caller_that_was_told_to_leave_still_holds_its_room(rig):
    (called,) = await lazy(rig, "called", mb=200)
    (caller,) = await lazy(rig, "caller")
    await rig.hold(caller)
    caller.pool.scale(0, 0)
    assert "cannot fit" in await error(called.ask(callers=("caller/1.0",)))


async def test_a_first_load_that_calls_another_new_model_does_not_keep_it_waiting(rig):
    caller, called = [await rig.add(name, lazy=True) for name in ("caller", "called")]
    caller.slow_load = True
    caller.ask()
    await rig.until(lambda: caller.loads)
    assert await answer(called.ask(callers=("caller/1.0",))) == "hi from first"


# Background requests, which are a shadow's copies and the calls that it makes.


async def test_a_copy_wakes_a_model_only_into_free_room(rig):
    shadow, a, b = await lazy(rig, "shadow", "a", "b")
    await error(copy := shadow.ask(background=True))
    assert isinstance(copy.error, Preempted) and statuses(shadow, a, b) == "SLEEPING READY READY"
    b.pool.scale(0, 0)
    assert await answer(shadow.ask(background=True)) == "hi from first"


@pytest.mark.parametrize("doing", ["loading", "running", "sequence"])
async def test_a_client_takes_a_shadows_room_first_and_without_waiting(rig, doing):
    (wanted,) = await lazy(rig, "wanted", mb=140)
    await rig.manager.remove((await rig.ready("large", mb=200, lazy=True)).pool, 100)
    (idle,) = await lazy(rig, "idle")
    shadow = await rig.add("shadow", lazy=True, sequence_batching=doing == "sequence")
    shadow.slow_load = doing == "loading"
    copy = shadow.ask("hold", background=True)
    await rig.until(lambda: shadow.loads if shadow.slow_load else shadow.batches)
    assert await answer(wanted.ask()) == "hi from first"
    assert isinstance(copy.error, Preempted) and statuses(shadow, idle) == "SLEEPING READY"


async def test_a_copy_does_not_keep_the_room_of_a_worker_that_is_leaving(rig):
    wanted, shadow = await lazy(rig, "wanted", "shadow", mb=200)
    copy = await rig.hold(shadow, background=True)
    shadow.pool.scale(0, 0)
    assert await answer(wanted.ask()) == "hi from first" and isinstance(copy.error, Preempted)


async def test_a_shadow_that_turns_out_too_large_is_the_one_that_goes(rig):
    (live,) = await lazy(rig, "live", mb=200)
    shadow = await rig.add("shadow", mb=200, lazy=True)
    await error(shadow.ask("hold", background=True))
    assert statuses(live, shadow) == "READY SLEEPING"


async def test_clients_go_ahead_of_copies_push_them_out_and_share_no_batch_with_them(rig):
    model = await rig.ready(queue_size=3, batch_size=4)
    await rig.hold(model)
    copies = [model.ask(text, background=True) for text in ("kept", "pushed out")]
    model.ask("first"), model.ask("second")
    model.holding = False
    await answer(copies[0])
    assert model.batches[1:] == [["first", "second"], ["kept"]] and isinstance(copies[1].error, Preempted)


@pytest.mark.parametrize("options", [{}, {"refuse_when_busy": True}])
async def test_a_copy_keeps_a_worker_from_a_client_for_a_second_at_most(rig, options):
    model = await rig.ready(lazy=True, **options)
    copy = await rig.hold(model, background=True)
    await rig.advance(10)
    client = model.ask()
    await rig.advance(1.1)
    assert await answer(client) == "hi from first"
    assert isinstance(copy.error, Preempted) and not model.pool.failures


async def test_a_copys_sequence_gives_its_place_to_a_clients(rig):
    model = await rig.add(sequence_batching=True)
    await answer(model.ask(sequence=InSequence(b"shadow-a"), background=True))
    same_id = Request("id", [], sequence=InSequence(b"shadow-a"))
    assert not model.pool.has_sequence_of(same_id)  # So no client is routed to it.
    assert await answer(model.ask(sequence=InSequence(b"b"))) == "hi from first"
    assert not model.pool.has_sequence_of(same_id) and model.pool.queue.open_sequences == {b"b"}
    with pytest.raises(Unavailable, match="maxNumSequence"):
        model.ask(sequence=InSequence(b"shadow-c"), background=True)
