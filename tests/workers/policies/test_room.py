import math

import pytest

from workers.policies import room, sizes
from workers.policies.room import Resident, Way
from workers.policies.sizes import Size

NOW = 100.0


def resident(name, holds, **facts):
    return Resident(name=name, holds={"memory": holds}, **facts)


def chosen(residents, need, free, waiting_since=NOW):
    offered = room.offers(residents, waiting_since, NOW)
    taken = room.choose({"memory": need}, {"memory": free}, offered)
    enough = not room.lacking({"memory": need}, {"memory": free}, taken)
    return [(offer.name, offer.way) for offer in taken] if enough else None


OLD, NEW = resident("old", 10, last_used=1), resident("new", 10, last_used=2)
BIG = resident("big", 30, last_used=3)
PINNED = resident("pinned", 10, may_sleep=False)
GROWN = resident("grown", 30, surplus={"memory": 20}, may_sleep=False, oldest_request=99)
BUSY = resident("busy", 10, oldest_request=99)


@pytest.mark.parametrize(
    ("residents", "need", "free", "waiting_since", "expected"),
    [
        ([NEW, OLD], 10, 10, NOW, []),
        ([NEW, OLD], 10, 0, NOW, [("old", Way.SLEEP)]),
        ([NEW, OLD], 15, 0, NOW, [("old", Way.SLEEP), ("new", Way.SLEEP)]),
        ([OLD, BIG], 25, 0, NOW, [("big", Way.SLEEP)]),  # It has to go anyway, and is enough alone.
        ([OLD], 25, 0, NOW, None),
        ([PINNED], 10, 0, 0, None),
        ([BUSY, NEW], 10, 0, 0, [("new", Way.SLEEP)]),
        ([resident("loading", 10, ready_since=math.inf)], 10, 0, NOW, None),
        ([GROWN, OLD], 10, 0, NOW, [("old", Way.SLEEP)]),
        ([GROWN], 10, 0, NOW, [("grown", Way.SHRINK)]),
        ([GROWN], 10, 0, None, None),  # Growth takes nothing from a model that is in use.
        ([BUSY], 10, 0, NOW - 1, None),
        ([BUSY], 10, 0, NOW - 6, [("busy", Way.TAKE_TURNS)]),
        ([resident("owes", 10, oldest_request=90)], 10, 0, NOW - 6, None),
        ([resident("fresh", 10, oldest_request=99, ready_since=98)], 10, 0, 0, [("fresh", Way.LATER)]),
        (
            [resident("slow", 10, oldest_request=99, ready_since=80, load_s=9)],
            10,
            0,
            0,
            [("slow", Way.LATER)],
        ),
    ],
)
def test_who_makes_room(residents, need, free, waiting_since, expected):
    assert chosen(residents, need, free, waiting_since) == expected


def test_only_a_model_on_the_full_device_sleeps():
    on = [
        Resident(name=gpu, holds={"memory": 1, gpu: 50}, last_used=n)
        for n, gpu in enumerate(["cuda:0", "cuda:1"])
    ]
    taken = room.choose({"memory": 1, "cuda:1": 50}, {"cuda:0": 0, "cuda:1": 0}, room.offers(on, NOW, NOW))
    assert [offer.name for offer in taken] == ["cuda:1"]


@pytest.mark.parametrize(
    ("callers", "most", "expected"),
    [
        ({"x": {"a"}}, 20, set()),
        ({"x": {"a"}}, 19, {"x"}),
        ({"x": {"a", "b"}}, 29, {"x"}),
        ({"x": {"a"}, "a": {"b"}}, 29, {"x"}),  # b waits behind a request that waits for x.
        ({"x": {"a"}, "y": {"b"}}, 29, {"x", "y"}),
        ({"x": {"a"}, "y": {"b"}}, 30, set()),
        ({"x": {"a"}, "small": {"b"}}, 21, set()),  # Once b has its answer, x fits.
    ],
)
def test_a_called_model_is_deadlocked_if_waiting_callers_hold_its_room(callers, most, expected):
    sizes = {"x": 10, "y": 10, "small": 1}
    needs = {name: {"memory": sizes[name]} for name in callers.keys() & sizes}
    held = {name: {"memory": 10} for name in "ab"}
    assert room.deadlocked(needs, callers, held, {"memory": most}) == expected


@pytest.mark.parametrize(
    ("need", "pinned", "expected"),
    [
        ({"memory": 10**9, "cuda:1": 10**12}, {}, ""),
        ({"memory": 2 * 10**9}, {}, "it needs 2.00 GB of memory, and model_memory is 1.00 GB"),
        ({"cuda:0": 6 * 10**8}, {}, "it needs 600 MB of cuda:0, and gpu_memory is 500 MB"),
        (
            {"memory": 6 * 10**8},
            {"memory": 5 * 10**8},
            "it needs 600 MB of memory, and model_memory is 1.00 GB, "
            "of which models that never sleep hold 500 MB",
        ),
    ],
)
def test_why_a_model_never_fits(need, pinned, expected):
    assert room.why_never(need, {"memory": 10**9, "cuda:0": 5 * 10**8}, pinned) == expected


@pytest.mark.parametrize(
    ("count", "own", "free", "most", "expected"),
    [
        (1, [], (10, 40), (70, 70), ["cuda:1"]),
        (2, [], (10, 40), (70, 70), ["cuda:1", "cuda:0"]),
        (1, ["cuda:1"], (10, 40), (70, 70), ["cuda:0"]),
        (1, [], (0, 20), (70, 20), ["cuda:0"]),  # The emptier one is too full of models that never sleep.
    ],
)
def test_where_new_workers_go(count, own, free, most, expected):
    gpus = ["cuda:0", "cuda:1"]
    free, most = (dict(zip(gpus, each, strict=True)) for each in (free, most))
    assert room.choose_devices(Size(gpu=30), count, gpus, own, free, most) == expected


@pytest.mark.parametrize(
    ("devices", "loading", "expected"),
    [
        ([], 0, {"memory": 0}),
        (["cpu"] * 4, 0, {"memory": 440}),
        (["cpu"] * 4, 1, {"memory": 447}),
        (["cuda:0,1", "cuda:1"], 0, {"memory": 420, "cuda:0": 50, "cuda:1": 100}),
    ],
)
def test_shared_weights_count_once(devices, loading, expected):
    assert sizes.taken(Size(own=10, shared=400, gpu=50, loading=7), devices, loading=loading) == expected
