import json
import tomllib

import pytest

from app.cli.bench.trials import Trial, best_of
from tests.app.cli.commands import relight, write

FILES = {
    "sleepy.py": "import time\ndef predict(batch):\n    time.sleep(0.05)\n    return batch",
    "failing.py": "def predict(batch):\n    raise ValueError('no such column')",
    "sample.json": '{"a": 1}',
}


def bench(folder, *args):
    write(folder, FILES)
    return relight("bench", *args, "--sample", "sample.json", "--seconds", 0.4, cwd=folder)


@pytest.mark.slow
def test_it_measures_each_combination_and_gives_toml_for_the_best(tmp_path):
    done = bench(tmp_path, "sleepy.py", "--batch-size", "1,8", "--workers", 1, "--max-p95", "30s", "--json")
    assert done.returncode == 0 and "[2/2] batch size 8" in done.stderr, done.stderr
    found = json.loads(done.stdout)
    single, batched = found["trials"]
    assert 0 < single["requests_per_s"] <= 20 and single["p50_ms"] >= 50 and single["mean_batch"] == 1
    assert batched == found["best"] and batched["time_ms"]["predict"] >= 50 and batched["memory_mb"] > 10
    [table] = tomllib.loads(found["toml"])["models"]
    assert (table["batch_size"], table["min_workers"]) == (8, 1)
    (tmp_path / "best.toml").write_text(found["toml"])
    assert relight("check", "best.toml", cwd=tmp_path).returncode == 0


@pytest.mark.slow
def test_it_says_why_when_nothing_will_do(tmp_path):
    slow = bench(tmp_path, "sleepy.py", "--batch-size", 1, "--workers", 1, "--max-p95", "10ms")
    assert slow.returncode == 1 and "too slow" in slow.stdout and "above 10ms" in slow.stderr
    failing = bench(tmp_path, "failing.py")
    assert failing.returncode == 1 and "no such column" in failing.stderr and "[2/" not in failing.stderr


@pytest.mark.parametrize("flags", [("--workers", "1,0"), ("--max-p95", "200")])
def test_a_wrong_flag_is_named(tmp_path, flags):
    done = bench(tmp_path, "sleepy.py", *flags)
    assert done.returncode == 2 and f"{flags[0]} takes" in done.stderr


def test_the_cheapest_of_those_within_the_limit_and_about_as_fast_is_best():
    rows = [(1, 1, 50, True), (8, 1, 97, True), (8, 2, 100, True), (32, 2, 300, False)]
    trials = [Trial(size, n, requests_per_s=rate, within_limit=fits) for size, n, rate, fits in rows]
    assert best_of(trials) is trials[1] and best_of(trials[3:]) is None
