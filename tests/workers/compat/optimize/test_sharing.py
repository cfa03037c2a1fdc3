import io
from types import SimpleNamespace

import pytest
import torch

from tests.support.server import wait_for, write_mar
from ts._optimize import Optimizer
from ts._optimize.sharing import share_weights

MODEL = """
    import torch

    class Wide(torch.nn.Sequential):
        def __init__(self):
            super().__init__(*(torch.nn.Linear(2000, 2000) for _ in range(4)))
"""
ONES = torch.ones(2000)


def wide():
    torch.manual_seed(0)
    return torch.nn.Sequential(*(torch.nn.Linear(2000, 2000) for _ in range(4)))


def through(save, load, thing):
    save(thing, saved := io.BytesIO())
    return load(io.BytesIO(saved.getvalue()))


def share(model, folder):
    context = SimpleNamespace(system_properties={"weights_dir": str(folder)})
    share_weights(model, context)
    return Optimizer.of(context).news()["optimizations"]


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("kind", ["eager", "script", "exported"])
def test_the_answers_stay_the_same(tmp_path, kind):
    model = wide()
    if kind == "script":
        model = through(torch.jit.save, torch.jit.load, torch.jit.script(model))
    elif kind == "exported":
        model = torch.export.export(model, (ONES,)).module()
    expected, before = model(ONES), next(model.parameters()).data_ptr()
    assert share(model, tmp_path)["inUse"] == ["shared weights"]
    assert next(model.parameters()).data_ptr() != before
    assert torch.equal(model(ONES), expected)


def test_a_worker_that_changes_its_weights_changes_nobody_elses(tmp_path):
    first, second = wide(), wide()
    for model in first, second:
        model[1].weight = model[0].weight
        model.register_buffer("row", model[0].weight.data[5])
        expected = model(ONES)
        share(model, tmp_path)
    first[0].weight.data.zero_()
    assert not first[1].weight.any() and not first.row.any()
    assert torch.equal(second(ONES), expected)
    assert len(list(tmp_path.glob("*.weights"))) == 1


def test_other_values_stay_private_and_a_folder_that_fails_is_done_without(tmp_path):
    first, second = wide(), wide()
    second[2].weight.data[7, 7] += 1
    expected = second(ONES)
    share(first, tmp_path)
    assert "1 of its 4 tensors differ" in share(second, tmp_path)["notInUse"]["shared weights"]
    assert torch.equal(second(ONES), expected)
    assert "FileNotFoundError" in share(wide(), tmp_path / "no/such")["notInUse"]["shared weights"]


@pytest.mark.slow
def test_a_served_model_that_is_scaled_up_holds_its_weights_once(server):
    torch.save(wide().state_dict(), saved := io.BytesIO())
    files = {"model.py": MODEL, "weights.pt": saved.getvalue()}
    parts = {"modelFile": "model.py", "serializedFile": "weights.pt", "config": {"isolation": "process"}}
    write_mar(server.store / "wide.mar", files, "array_handler", **parts)
    assert server.register("wide.mar", initial_workers=1).status_code == 200
    alone, expected = server.describe("wide"), server.predict("wide", json=ONES.tolist()).json()
    assert not list(server.tmp.rglob("*.weights"))
    server.admin.put("/models/wide", params={"min_worker": 3, "synchronous": True})
    together = server.wait_ready("wide", 3)
    assert together["handler"]["optimizations"]["inUse"] == ["shared weights"]
    assert alone["workers"][0]["id"] not in [worker["id"] for worker in together["workers"]]
    assert together["memoryBytes"] < 3 * alone["memoryBytes"] - 100e6  # Two more copies would be 128 MB.
    assert server.predict("wide", json=ONES.tolist()).json() == pytest.approx(expected, abs=1e-5)
    server.admin.delete("/models/wide")
    wait_for(lambda: not list(server.tmp.rglob("*.weights")), "the shared file to go")
