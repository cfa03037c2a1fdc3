"""`relight check --optimize fast`."""

import math
import re

import pytest

from app.cli.check.speed import difference
from tests.app.cli.commands import relight, sections, write

HANDLERS = {
    # It stands for a model that `fast` makes quicker and a little different.
    "trades.py": """
        import time

        def handle(data, context):
            fast = context.system_properties["optimize"] == "fast"
            time.sleep(0.002 if fast else 0.04)
            return data and [{"score": 0.75 if fast else 0.5}] * len(data)
    """,
    "counts.py": """
        import itertools
        calls = itertools.count()

        def predict(batch):
            return [next(calls) for _ in batch]
    """,
}


@pytest.mark.slow
def test_it_prints_the_speed_up_the_difference_and_what_is_in_use(tmp_path):
    write(tmp_path, {**HANDLERS, "sample.txt": "hello"})
    done = relight("check", *HANDLERS, "--optimize=fast", "--batch-size=2", "-s", "sample.txt", cwd=tmp_path)
    assert done.returncode == 0, done.stdout + done.stderr
    trades, counts = (sections(done.stdout)[name] for name in ("trades", "counts"))
    ratios = re.findall(r"([\d.]+) times (for one client|in batches of 2)", trades)
    assert len(ratios) == 2 and all(float(ratio) > 1 for ratio, _ in ratios)
    assert "numbers differ by at most 0.25" in trades
    assert "no fast path" in trades and "neither self.model" in trades
    assert "the answer changes with every call" in counts


@pytest.mark.parametrize(
    ("exact", "fast", "words"),
    [
        ({"a": [1, math.nan, "x"]}, {"a": [1, math.nan, "x"]}, "none"),
        ([[1.0] * 16], [[1.0] * 15 + [0.0]], "numbers differ by at most 1; the lowest cosine is 0.9682"),
        ({"cat": 0.5, "dog": 0.5}, {"dog": 0.5, "cat": 0.5}, "['cat', 'dog'] became ['dog', 'cat']"),
        ([1.0, 3], [math.inf, 4], "1.0 became inf; 1 more values changed"),
        ([1], [1, 2], "[1] became [1, 2]"),
        (b"\x89PNG", b"\x89PNG", "none"),
    ],
)
def test_a_difference_is_put_in_words(exact, fast, words):
    assert difference(exact, fast) == words
