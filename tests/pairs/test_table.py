"""The table is whole. These need no server."""

from itertools import combinations

import pytest

from tests.pairs.rows import PARTS, REFUSALS, REFUSED_ROWS, ROWS, has_meaning


@pytest.mark.parametrize("part", PARTS, ids=repr)
def test_each_pair_is_either_tried_or_refused(part):
    for other in PARTS:
        if other is not part and has_meaning([part, other]):
            tried = [row for row in ROWS if {part, other} <= set(row.parts)]
            assert bool(tried) != (frozenset([part, other]) in REFUSALS), f"{part} with {other}"
            if tried and not (part.slow or other.slow):
                assert not all(row.slow for row in tried), f"`make test` leaves out {part} with {other}"


def test_each_refusal_has_a_row_in_which_nothing_else_is_refused():
    found = [set(map(frozenset, combinations(row.parts, 2))) & REFUSALS.keys() for row in REFUSED_ROWS]
    assert found == [{pair} for pair in REFUSALS]
