"""Which waits of models for each other can never end."""

import pytest

from app.service.deadlocks import Wait, deadlocked


def waits(*steps, slots=1):
    """A step such as "a1 b x" says that worker 1, of model a, waits for model b on behalf of request x."""
    found = []
    for since, step in enumerate(steps):
        worker, called, request = step.split()
        own_slots = slots if worker[0] == "a" else 1
        found.append(Wait(since, int(worker[1]), request, worker[0], called, frozenset({request}), own_slots))
    return found


@pytest.mark.parametrize(
    ("found", "workers", "stuck"),
    [
        (waits("a1 b x", "b2 c x"), {"b": {2}, "c": {3}}, []),
        (waits("a1 b x", "b2 a y"), {"a": {1}, "b": {2}}, [0, 1]),
        (waits("a1 b x", "b2 a y"), {"a": {1, 3}, "b": {2}}, []),
        (waits("a1 b x", "b2 a y", "a3 b z"), {"a": {1, 3}, "b": {2}}, [0, 1, 2]),
        (waits("a1 b x", "b2 a y", "c3 a z"), {"a": {1}, "b": {2}}, [0, 1]),
        (waits("a1 b x", "b2 c x", "c3 a y"), {"a": {1}, "b": {2, 4}, "c": {3}}, [0, 1, 2]),
        (waits("a1 b x", "b2 a y", slots=2), {"a": {1}, "b": {2}}, []),
        (waits("a1 b x", "a1 b z", "b2 a y", slots=2), {"a": {1}, "b": {2}}, [0, 1, 2]),
        (waits("a1 b x", "a1 c z", "b2 a y", slots=2), {"a": {1}, "b": {2}, "c": {3}}, []),
        (waits("a1 b x", "b2 a y"), {"a": set(), "b": {2}}, []),
    ],
    ids=[
        "a chain",
        "two requests that cross",
        "a free worker",
        "every worker waits",
        "a bystander is spared",
        "the worker that has the request waits, though another is free",
        "an async worker with room",
        "an async worker that is full",
        "an async worker that will have room",
        "a model whose next worker is on its way",
    ],
)
def test_only_the_waits_of_a_cycle_are_deadlocked(found, workers, stuck):
    assert [wait.since for wait in deadlocked(found, workers)] == stuck
