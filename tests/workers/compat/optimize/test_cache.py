"""The cache of converted models, and the digest that names a model in it."""

import os
import subprocess
import sys

import pytest
import torch
from torch import nn

from tests.support.server import ROOT
from tests.workers.compat.optimize.test_guards import CHANGES, Net
from ts._optimize.engines.cache import Cache
from ts._optimize.engines.digest import digest
from ts._optimize.state import ModelState


@pytest.fixture
def cache(tmp_path):
    return Cache(tmp_path / "state/engines", 3500)


def add(cache, key, size=1000):
    with cache.draft() as draft:
        (files := draft / "entry").mkdir()
        (files / "weights").write_bytes(bytes(size))
        return cache.add(key, files, {"key": key})


def test_an_entry_is_found_again_in_a_private_folder(cache):
    assert cache.find("a") is None
    assert add(cache, "a") == cache.find("a") == (cache.folder / "a", {"key": "a"})
    assert cache.folder.stat().st_mode & 0o777 == 0o700


@pytest.mark.parametrize("file", ["weights", "facts.json", "checksums.json"])
@pytest.mark.parametrize("damage", ["a byte", "cut short", "removed"])
def test_a_damaged_entry_counts_as_absent_and_is_replaced(cache, file, damage):
    path = add(cache, "a").folder / file
    whole = path.read_bytes()
    path.write_bytes(whole[:-3] + b"\1" + whole[-2:] if damage == "a byte" else whole[:5])
    if damage == "removed":
        path.unlink()
    assert cache.find("a") is None
    assert add(cache, "a") == cache.find("a")


def test_the_entries_that_were_used_longest_ago_make_room(cache):
    for age, key in enumerate("abc"):
        os.utime(add(cache, key).folder, (age, age))
    cache.find("a")
    add(cache, "d")
    assert [key for key in "abcd" if cache.find(key)] == ["a", "c", "d"]
    with pytest.raises(OSError, match="engine_cache_size is 3,500"):
        add(cache, "e", size=4000)
    assert sorted(each.name for each in cache.folder.iterdir()) == [".lock", "a", "c", "d"]


def test_a_folder_that_others_can_write_is_not_trusted(cache):
    add(cache, "a")
    cache.folder.chmod(0o777)
    assert cache.find("a") is None
    with pytest.raises(PermissionError, match="mode 700"):
        add(cache, "a")


@pytest.mark.parametrize("change", CHANGES)
def test_whatever_changes_the_answers_changes_the_digest(change, monkeypatch):
    before = digest(ModelState(model := Net().eval()))
    assert digest(ModelState(model)) == before
    CHANGES[change](model, monkeypatch)
    assert digest(ModelState(model)) != before


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize(
    "prepare", [lambda model: model, lambda model: torch.jit.trace(model, torch.ones(1))]
)
def test_code_and_its_constants_count_for_the_digest(prepare):
    def digest_of(body):
        source = f"class Net(nn.Module):\n  def forward(self, x): return {body}"
        exec(source, names := {"nn": nn, "torch": torch, "__name__": "model"})
        return digest(ModelState(prepare(names["Net"]())))

    bodies = [
        "x * 2",
        "x * 3",
        "x + 2",
        "x.sin()",
        "x.cos()",
        "x + torch.tensor([1])",
        "x + torch.tensor([2])",
    ]
    assert len(set(map(digest_of, bodies * 2))) == len(bodies)


@pytest.mark.slow
def test_every_process_gives_a_model_the_same_digest():
    code = """if True:
        import torch, workers
        from ts._optimize.engines.digest import digest
        from ts._optimize.state import ModelState
        class Net(torch.nn.Linear):
            names = set("abcdef")
            def forward(self, x): return [each for each in x if each in {"a", "b", "c", "d"}]
        torch.manual_seed(0)
        print(digest(ModelState(Net(4, 4))))
    """
    environments = (os.environ | {"PYTHONHASHSEED": seed} for seed in "12")
    one, other = (
        subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, env=e) for e in environments
    )
    assert one == other
