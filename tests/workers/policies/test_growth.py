import itertools
import random

import pytest

from workers.policies import growth
from workers.policies.growth import History, Trial, Window


def window(load, answered=100):
    return Window([load] * 10 if isinstance(load, int | float) else load, answered, answered, 1.0)


def decide(seen, workers, history=None, *, least=1, most=8, now=0):
    history = history or History(calm_since=0)
    return growth.decide(seen, history, workers=workers, least=least, most=most, down_after_s=60, now=now)


@pytest.mark.parametrize(
    ("seen", "workers", "history", "now", "expected"),
    [
        (window(1), 1, None, 0, 1),  # Busy, and nobody waits.
        (window(9), 1, None, 0, 2),
        (window(20), 4, None, 0, 6),
        (window(4.5), 4, None, 0, 5),
        (window(20), 8, None, 0, 8),
        (window([0] * 7 + [9] * 3), 1, None, 0, 1),  # A burst.
        (window(9, 190), 2, History(0, trial=Trial(1, 100)), 0, 3),
        (window(9, 110), 2, History(0, trial=Trial(1, 100)), 0, 1),
        (window(1, 100), 2, History(0, trial=Trial(1, 100)), 0, 2),  # It has caught up.
        (window(9), 1, History(0, ceiling=1, ceiling_until=50), 49, 1),
        (window(9), 1, History(0, ceiling=1, ceiling_until=50), 50, 2),
        (window(0, 0), 8, None, 59, 8),
        (window(0, 0), 8, None, 60, 4),
        (window(0, 0), 8, History(0, needed=6), 60, 6),
        (window(0, 0), 1, None, 60, 1),
    ],
)
def test_the_next_number_of_workers(seen, workers, history, now, expected):
    decision = decide(seen, workers, history, now=now)
    assert (decision.workers, bool(decision.why)) == (expected, expected != workers)


@pytest.mark.parametrize(("answered", "expected"), [(0, 0), (1, 1)])
def test_the_last_worker_goes_only_when_nothing_is_asked(answered, expected):
    assert decide(window(0, answered), 1, least=0, now=60).workers == expected


def an_hour_of(seen_with):
    workers, history, counts = 1, None, []
    for now in range(3600):
        workers, _, history = decide(seen_with(workers), workers, history, now=now)
        counts.append(workers)
    return counts, sum(before != after for before, after in itertools.pairwise(counts))


def test_it_stays_where_another_worker_stops_helping_and_tries_more_ever_less_often():
    counts, changes = an_hour_of(lambda workers: window(50, 100 * min(workers, 3)))
    assert counts[:4] == [2, 3, 4, 3]
    assert counts.count(3) > 3590
    assert changes <= 12


def test_a_load_that_wavers_about_a_step_does_not_flap():
    chance = random.Random(0)

    def seen_with(workers):
        loads = [chance.uniform(1, 3.5) for _ in range(10)]
        return window(loads, int(sum(10 * min(load, workers) for load in loads)))

    counts, changes = an_hour_of(seen_with)
    assert counts == sorted(counts)  # It never takes a worker away that it then wants back.
    assert 3 <= counts[-1] <= 4 and changes <= 3
