"""Which model sleeps to make room for another, and when no room can be made."""

import enum
import math
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from workers.policies.sizes import MEMORY, Amounts, Size, gpus_of, in_words

TURN_S = 5.0  # How long a request waits for room before models that never go idle must take turns with it.
TURN_IN_LOADS = 3  # A turn is also at least this many loads long, so that most of the time goes to serving.
QUIET_S = 10.0  # Low-priority requests leave an idle model in memory for this long after an online request.
LOW_WAIT_S = 60.0  # After waiting this long for room, they count as an online request that has just come.
ONLY_LOW = math.inf  # The oldest request of a model that has only low-priority ones. Any other is older.


class Way(enum.Enum):
    """How a model gives up memory, from the least to the most harm."""

    SLEEP = enum.auto()  # It is idle.
    SHRINK = enum.auto()  # It goes back to its least workers.
    TAKE_TURNS = enum.auto()  # It finishes what it is running, and its later requests wait for room.
    LATER = enum.auto()  # As TAKE_TURNS, but it has not been awake for long enough yet.


@dataclass(frozen=True, kw_only=True)
class Resident:
    """A model that is awake."""

    name: str
    holds: Amounts
    surplus: Amounts = field(default_factory=dict)  # The part that its autoscaled workers hold.
    may_sleep: bool = True
    last_used: float = 0
    last_online: float = -math.inf  # When it last had an online request.
    oldest_request: float | None = None  # When it arrived. None if the model is idle.
    ready_since: float = -math.inf  # Infinite while it loads.
    load_s: float = 0


class Offer(NamedTuple):
    name: str
    way: Way
    frees: Amounts


def offers(residents: Sequence[Resident], waiting_since: float | None, now: float) -> list[Offer]:
    """Who can make room, best first. Only a waiting request gets more than idle models to give way."""
    found = []
    for each in sorted(residents, key=lambda resident: resident.last_used):
        if each.may_sleep and each.oldest_request is None and each.ready_since <= now:
            found.append(Offer(each.name, Way.SLEEP, each.holds))
            continue
        if waiting_since is None:
            continue
        if each.surplus:
            found.append(Offer(each.name, Way.SHRINK, each.surplus))
        # First come, first served: a model keeps its place while it owes an answer to an older request.
        overtakes = each.oldest_request is None or each.oldest_request > waiting_since
        if (
            each.may_sleep
            and overtakes
            and (now - waiting_since >= TURN_S or each.oldest_request == ONLY_LOW)
        ):
            had_turn = now - each.ready_since >= max(TURN_S, TURN_IN_LOADS * each.load_s)
            rest = Counter(each.holds) - Counter(each.surplus)
            found.append(Offer(each.name, Way.TAKE_TURNS if had_turn else Way.LATER, rest))
    return sorted(found, key=lambda offer: offer.way.value)


def lacking(need: Amounts, free: Amounts, taken: Sequence[Offer] = ()) -> dict[str, int]:
    """How much is missing of each resource that has a budget, and so is in `free`."""
    missing = {
        resource: amount - free[resource] - sum(offer.frees.get(resource, 0) for offer in taken)
        for resource, amount in need.items()
        if resource in free
    }
    return {resource: amount for resource, amount in missing.items() if amount > 0}


def choose(need: Amounts, free: Amounts, offered: Sequence[Offer]) -> list[Offer]:
    """The first offers that together make room, less those that the others make needless.

    If all of them together would not, it is all that help. `lacking` tells the two cases apart.
    """
    chosen: list[Offer] = []
    for offer in offered:
        if any(offer.frees.get(resource) for resource in lacking(need, free, chosen)):
            chosen.append(offer)
    for offer in reversed(chosen.copy()):
        others = [other for other in chosen if other is not offer]
        if lacking(need, free, others) == lacking(need, free, chosen):
            chosen = others
    return chosen


def blocked_by(models: Collection[str], callers: Mapping[str, Collection[str]]) -> set[str]:
    """The models that wait for one of `models`, directly or through others. `callers` is by called model."""
    blocked: set[str] = set()
    while found := {caller for model in (*models, *blocked) for caller in callers.get(model, ())} - blocked:
        blocked |= found
    return blocked


def deadlocked(
    needs: Mapping[str, Amounts],
    callers: Mapping[str, Collection[str]],
    held: Mapping[str, Amounts],
    most: Amounts,
) -> set[str]:
    """Which of the called models in `needs` can never wake, because their callers hold the room.

    A model that fits beside all the waiting callers will answer its own, and then those let go of theirs.
    """
    stuck = set(needs)
    while True:
        taken = sum((Counter(held.get(name, {})) for name in blocked_by(stuck, callers)), Counter[str]())
        free = {resource: amount - taken[resource] for resource, amount in most.items()}
        if not (fitting := {name for name in stuck if not lacking(needs[name], free)}):
            return stuck
        stuck -= fitting


def why_never(need: Amounts, budgets: Amounts, pinned: Amounts, holders: str = "never sleep") -> str:
    """Why `need` cannot be met however long we wait, or nothing. `pinned` is held by models that stay."""
    for resource in lacking(need, {name: most - pinned.get(name, 0) for name, most in budgets.items()}):
        what, setting = ("memory", "model_memory") if resource == MEMORY else (resource, "gpu_memory")
        text = (
            f"it needs {in_words(need[resource])} of {what}, and {setting} is {in_words(budgets[resource])}"
        )
        if pinned.get(resource):
            text += f", of which models that {holders} hold {in_words(pinned[resource])}"
        return text
    return ""


def choose_devices(
    size: Size, count: int, usable: Sequence[str], own: Sequence[str], free: Amounts, most: Amounts
) -> list[str]:
    """Where `count` more workers go: spread out, on the emptiest of the devices that could hold them.

    `own` has the devices of the model's present workers, and `most` what each GPU could ever give.
    """
    chosen: list[str] = []

    def rank(device: str) -> tuple[bool, int, float]:
        workers, gpus = [*own, *chosen].count(device), [gpu for gpu in gpus_of(device) if gpu in free]
        too_small = any(most[gpu] < size.gpu * (workers + 1) for gpu in gpus)
        return too_small, workers, -min((free[gpu] for gpu in gpus), default=0)

    for _ in range(count):
        chosen.append(min(usable, key=rank))
    return chosen
