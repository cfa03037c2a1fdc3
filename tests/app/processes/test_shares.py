import pytest

from app.processes.parts import shares, split


@pytest.mark.parametrize(
    ("target", "home", "expected"),
    [(0, 1, [0, 0, 0]), (1, 1, [0, 1, 0]), (2, 2, [1, 0, 1]), (3, 1, [1, 1, 1]), (7, 2, [2, 2, 3])],
)
def test_workers_are_dealt_out_from_the_home(target, home, expected):
    assert shares(target, home, 3) == expected


@pytest.mark.parametrize(
    ("total", "weights", "expected"),
    [(100, [1, 1, 1], [33, 33, 34]), (100, [2, 0, 1], [66, 0, 34]), (5, [0, 1, 0], [0, 5, 0]), (5, [0], [0])],
)
def test_a_queue_limit_is_split_without_loss(total, weights, expected):
    assert split(total, weights) == expected
