"""The benchmarks' arithmetic. Their figures come from `make benchmark`."""

import pytest

from benchmarks import report, turns
from benchmarks.servers import BARE_LOOP, RELIGHT


@pytest.mark.parametrize(("ours", "verdict"), [(90, "missed"), (97, "met"), (129, "broken")])
def test_beating_a_bare_loop_is_a_broken_measurement(ours, verdict):
    drift = [1, 0.5, 2]
    rates = {RELIGHT: [ours * each for each in drift], BARE_LOOP: [100 * each for each in drift]}
    (ratio,) = report.ratios({"Long compute-bound calls, req/s": rates})
    assert (ratio.value, ratio.verdict) == (pytest.approx(ours / 100), verdict)


def test_servers_all_start_and_then_take_turns():
    def run(values):
        yield turns.READY
        yield from (("rate", value) for value in values)

    measured = turns.interleaved({"a": run([1, 3, 4]), "b": run([2])})
    assert [(server, value) for server, _, value in measured] == [("a", 1), ("b", 2), ("a", 3), ("a", 4)]
