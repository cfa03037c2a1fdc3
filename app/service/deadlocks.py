"""Find the calls between models that wait for each other in a cycle. This needs no clock, I/O or server."""

from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple


class Wait(NamedTuple):
    """A call that holds up a worker, as every process of the server sees it."""

    since: float
    worker: int
    request: str
    caller: str
    called: str
    holds: frozenset[str]  # The ids of the worker's requests that cannot finish meanwhile.
    slots: int  # The worker takes no other request while this many of its batches wait.


def deadlocked(waits: list[Wait], workers: Mapping[str, set[int]]) -> list[Wait]:
    """Those of the waits that hold each other up in a cycle. `workers` has each called model's."""
    while waits:
        callers, called = {wait.caller for wait in waits}, {wait.called for wait in waits}
        # This quick test is enough for models that do not call each other in a circle.
        kept = [wait for wait in waits if wait.called in callers and wait.caller in called]
        if len(kept) == len(waits) and len(kept := _still_blocked(waits, workers)) == len(waits):
            break
        waits = kept
    return waits


def _still_blocked(waits: list[Wait], workers: Mapping[str, set[int]]) -> list[Wait]:
    """Those that are held up by one of the others, and hold one up."""
    batches, by_caller = defaultdict(set), defaultdict(list)
    for wait in waits:
        batches[wait.worker].add(wait.request)
        by_caller[wait.caller].append(wait)
    full = {wait.worker for wait in waits if len(batches[wait.worker]) >= wait.slots}
    # A wait is held up by the worker that has its request, or by all of them if none could take it.
    blockers = {
        wait: by_caller[wait.called]
        if (ids := workers.get(wait.called)) and ids <= full
        else [other for other in by_caller[wait.called] if wait.request in other.holds]
        for wait in waits
    }
    blocking = {other for others in blockers.values() for other in others}
    return [wait for wait in waits if blockers[wait] and wait in blocking]
