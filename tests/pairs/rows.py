"""Few rows that between them have every pair that works, and a row for each pair that is refused.

`python -m tests.pairs.rows` prints them.
"""

from itertools import combinations, product
from typing import NamedTuple

from tests.pairs.axes import Feature, Kind, Protocol
from tests.pairs.features import FEATURES, low_priority
from tests.pairs.kinds import KINDS, async_function, class_with_prepare, torchserve_function
from tests.pairs.protocols import PROTOCOLS, kserve_v2, openai_completions, torchserve_grpc
from tests.pairs.refusals import MEANINGLESS, REFUSED

PARTS = [*FEATURES, *KINDS, *PROTOCOLS]
# In most rows. Otherwise some would hide others: a model that may sleep, for one, never runs in a thread.
MOST_FEATURES = 3


class Row(NamedTuple):
    kind: Kind
    protocol: Protocol
    features: tuple[Feature, ...]

    @classmethod
    def of(cls, parts):
        *features, kind, protocol = sorted(parts, key=PARTS.index)
        return cls(kind, protocol, tuple(features))

    @property
    def parts(self):
        return (self.kind, self.protocol, *self.features)

    @property
    def name(self):
        return "-".join(part.name for part in self.parts)

    @property
    def slow(self):
        return any(part.slow for part in self.parts) or len(self.features) > MOST_FEATURES

    @property
    def task(self):
        return next(task for task in self.kind.tasks if task in self.protocol.tasks)


def pairs_in(parts):
    return set(map(frozenset, combinations(parts, 2)))


def has_meaning(parts):
    kinds, protocols = ([part for part in parts if isinstance(part, axis)] for axis in (Kind, Protocol))
    return (
        len(kinds) <= 1
        and len(protocols) <= 1
        and all(set(kind.tasks) & set(protocol.tasks) for kind, protocol in product(kinds, protocols))
        and not any(all(set(group) & set(parts) for group in groups) for groups in MEANINGLESS)
    )


REFUSALS = {frozenset(pair): each.names for each in REFUSED for pair in product(each.these, each.those)}
# A model does not say which protocols or priorities it is for, so these are refused when a request comes.
REFUSED_BY_REQUEST = {
    pair for pair in REFUSALS if low_priority in pair or (pair & set(KINDS) and pair & set(PROTOCOLS))
}


def _fits(parts, refused=frozenset()):
    return has_meaning(parts) and pairs_in(parts) & REFUSALS.keys() <= refused


def _completed(parts, wanted, refused=frozenset()):
    """The row with `parts` that has the most `wanted` pairs, found greedily. Only `refused` are refused."""
    parts, slow = list(parts), any(part.slow for part in parts)

    def fits(part):
        return _fits([*parts, part], refused)

    def gain(part):
        return sum(frozenset((part, other)) in wanted for other in parts)

    for axis in KINDS, PROTOCOLS:
        if not set(axis) & set(parts):
            parts.append(max(filter(fits, axis), key=lambda part: (not part.slow, gain(part))))
    while len(parts) < MOST_FEATURES + 2:
        fitting = [part for part in FEATURES if part not in parts and part.slow <= slow and fits(part)]
        best = max(fitting, key=gain, default=None)
        if best is None or gain(best) < 2:  # A row of its own would do as much.
            break
        parts.append(best)
    return Row.of(parts)


def _covering():
    """The pairs that `make test` can try come first, so that none of them is left to a slow row."""
    pairs = [pair for pair in combinations(PARTS, 2) if has_meaning(pair) and frozenset(pair) not in REFUSALS]
    wanted = set(map(frozenset, pairs))
    for pair in sorted(pairs, key=lambda pair: any(part.slow for part in pair)):
        if frozenset(pair) in wanted:
            yield (row := _completed(pair, wanted))
            wanted -= pairs_in(row.parts)


def _crowded(kind, protocol):
    """A row with each feature that can join it, for the faults that take more than two."""
    parts = [kind, protocol]
    for feature in FEATURES:
        if not feature.slow and _fits([*parts, feature]):
            parts.append(feature)
    return Row.of(parts)


ROWS = [
    *_covering(),
    _crowded(torchserve_function, torchserve_grpc),
    _crowded(class_with_prepare, kserve_v2),
    _crowded(async_function, openai_completions),
]
REFUSED_ROWS = {_completed(pair, set(), {pair}): names for pair, names in REFUSALS.items()}

if __name__ == "__main__":
    print(*(row.name for row in ROWS), *(f"refused: {row.name}" for row in REFUSED_ROWS), sep="\n")
