import pytest
from hypothesis import given
from hypothesis import strategies as st

from ts._optimize.schedule import Schedule
from ts._optimize.shapes import bucket, passes


def test_buckets_are_few_and_waste_under_a_third():
    assert sorted({bucket(size) for size in range(1, 65)}) == [1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64]
    assert all(size <= bucket(size) < size * 1.5 for size in range(1, 5000))
    assert [bucket(size, 16) for size in (1, 16, 17)] == [16, 16, 24]


@given(st.lists(st.integers(0, 600), max_size=200), st.integers(0, 1000))
def test_every_text_is_in_one_pass_and_every_pass_is_within_the_budget(lengths, overhead):
    groups = passes(lengths, lambda length: bucket(length, 16), budget=512, overhead=overhead)
    assert sorted(index for group in groups for index in group) == list(range(len(lengths)))
    for group in groups:
        assert len(group) == 1 or len(group) * max(lengths[index] for index in group) <= 512


@pytest.mark.parametrize(("overhead", "expected"), [(50, [{0, 2, 3}, {1}]), (2000, [{0, 1, 2, 3}])])
def test_a_long_text_runs_apart_unless_a_pass_costs_more_than_the_padding(overhead, expected):
    groups = passes([10, 400, 12, 9], int, budget=4096, overhead=overhead)
    assert sorted(map(set, groups), key=min) == expected


def test_checks_thin_out_but_never_stop():
    schedule = Schedule()
    checked = [call for call in range(1, 4000) if schedule.due()]
    assert checked == [1, 2, 4, 8, 16, 32, 64, 128, 256, 512, 1024, 2048, 3072]
