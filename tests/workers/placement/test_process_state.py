"""A load that changes the whole process in a way that its source does not show, in a real server."""

import subprocess
import sys

import pytest

pytestmark = pytest.mark.slow

# Placement does not see what `hidden` imports, or what becomes of a module that is passed on.
HIDDEN = """
    import json, math, os, random, numpy, torch
    hidden = __builtins__["__import__"]
    patch = lambda *arguments: setattr(*arguments)

    def load():
        {}

    def predict(do: str):
        return [random.random(), numpy.random.rand(), torch.rand(1).item()]
"""
NEIGHBOUR = """
    import math, os, numpy, torch

    def predict(do: str):
        return [
            bool(numpy.isinf(numpy.float64(1) / 0)),
            torch.backends.mkldnn.enabled,
            torch.is_anomaly_enabled(),
            str(torch.ones(1).dtype),
            torch.nn.functional.relu(torch.tensor(-1)).item(),
            torch.nn.Identity()(2),
            math.pi,
            os.getenv("MODE"),
            torch.initial_seed() == 1,
        ]
"""
ALONE = [True, True, False, "torch.float32", 0, 2, 3.141592653589793, None, False]


@pytest.fixture(scope="module")
def neighbour(server):
    server.deploy("neighbour", NEIGHBOUR)
    assert server.describe("neighbour")["workers"][0]["placement"] == "thread"
    return lambda: server.predict("neighbour", json={"do": ""}).json()


@pytest.mark.parametrize(
    ("statement", "changed"),
    [
        ("hidden('warnings').simplefilter('error')", "warnings.filters"),
        ("hidden('torch').backends.mkldnn.set_flags(False)", "torch.backends.mkldnn.enabled"),
        ("hidden('torch').autograd.set_detect_anomaly(True)", "torch.set_anomaly_enabled"),
        ("hidden('torch').set_default_dtype(torch.float64)", "torch.set_default_dtype"),
        ("patch(torch.nn.functional, 'relu', torch.abs)", "torch.nn.functional.relu"),
        ("patch(torch.nn.Identity, 'forward', lambda self, x: 0)", "torch.nn.Identity.forward"),
        ("patch(math, 'pi', 3)", "math.pi"),
        ("(lambda found: found.update(MODE='a'))(os.environ)", "os.environ['MODE']"),
    ],
)
def test_a_change_is_put_back_and_its_model_moves(deploy, neighbour, statement, changed):
    assert f"all threads share ({changed})" in deploy(HIDDEN.format(statement)).wait_placed("process")
    assert neighbour() == ALONE


@pytest.mark.parametrize(
    ("statement", "index", "first"),
    [
        ("hidden('random').seed(1)", 0, 0.1343642),
        ("hidden('numpy').random.seed(1)", 1, 0.4170220),
        ("hidden('torch').manual_seed(1)", 2, 0.7576316),
    ],
)
def test_a_seeded_model_keeps_its_numbers_to_itself(deploy, neighbour, statement, index, first):
    other, seeded = deploy(HIDDEN.format("pass")), deploy(HIDDEN.format(statement))
    assert other.answer()[index] != pytest.approx(first)
    assert seeded.answer()[index] == pytest.approx(first)
    assert neighbour() == ALONE


@pytest.mark.parametrize(
    "statement",
    [
        "torch.nn.Linear(8, 8), numpy.random.rand(1000), [random.random() for _ in range(10_000)]",
        "torch.optim.SGD(torch.nn.Linear(1, 1).parameters())",  # This wraps some of torch.
    ],
)
def test_drawing_numbers_and_a_librarys_own_doings_move_nobody(deploy, statement):
    assert deploy(HIDDEN.format(statement)).placements() == [("thread", "READY")]


def test_each_switch_is_read_and_has_the_default_of_its_library():
    code = """if True:
        import numpy.random, PIL.ImageFile, torch
        from workers.runners.shared_state import _SWITCHES
        print([each.name for each in _SWITCHES if each.get(each.library) != each.default])
    """
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"
