"""`relight check`."""

import shlex
import sys
import textwrap
import tomllib

import pytest

from tests.app.cli.commands import SHOUT, relight, sections, write
from tests.app.workflows.support import CHAIN, NODES, write_war
from tests.support.server import ECHO, write_mar

pytestmark = pytest.mark.slow

PIP = f"{shlex.quote(sys.executable)} -m pip"
FIRST_ONLY = "def handle(data, context):\n    return data and [data[0]['body']]"
HANDLERS = {
    "shout.py": SHOUT,
    "first_only.py": FIRST_ONLY,
    "mixes.py": "def predict(batch):\n    return [batch[0] * len(batch) for _ in batch]",
    "raises_on_two.py": "def predict(batch):\n    (only,) = batch\n    return [only]",
    "environ.py": "import os\nos.environ['A'] = '1'\npredict = lambda batch: batch",
    "markup.py": "def predict(batch):\n    return ['[bold]x[/bold] :smile: \\x1b]0;title\\x07'] * len(batch)",
    "no_package.py": "import cv2_that_nobody_has",
    "no_file.py": "open('labels.txt')",
    "raises.py": "def predict(batch):\n    return 1 / 0",
    "dies.py": "import os\ndef predict(batch):\n    os._exit(3)",
}


@pytest.fixture(scope="module")
def reports(tmp_path_factory):
    folder = tmp_path_factory.mktemp("check")
    write(folder, {**HANDLERS, "sample.txt": "hello"})
    done = relight("check", *HANDLERS, "--sample", "sample.txt", cwd=folder)
    assert done.returncode == 1
    assert done.stdout.endswith("6 of 10 passed. Failed: no_package 1.0, no_file 1.0, raises 1.0, dies 1.0\n")
    return sections(done.stdout)


@pytest.mark.parametrize(
    ("model", "facts"),
    [
        ("shout", ["passed", "plain function predict in shout.py", "in a thread", " s, ", " MB", "HELLO"]),
        ("shout", ["batch of 2 yes, with the same answers"]),
        ("first_only", ["passed", "function handle in first_only.py", "no, so keep batch_size at 1"]),
        ("mixes", ["the answers differ"]),
        ("raises_on_two", ["no, so keep batch_size at 1: ValueError", "raises_on_two.py:2"]),
        ("environ", ["in a process, because", "environ.py:2"]),
        ("markup", ["[bold]x[/bold] :smile: \\x1b]0;title\\x07"]),
        ("no_package", ["FAILED", "Traceback", f"{PIP} install cv2_that_nobody_has"]),
        ("no_file", ["FAILED", "labels.txt", "--extra-files"]),
        ("raises", ["FAILED", "ZeroDivisionError", "return 1 / 0"]),
        ("dies", ["FAILED", "exited with code 3"]),
    ],
)
def test_the_report_tells_what_the_handler_does(reports, model, facts):
    assert [fact for fact in facts if fact not in reports[model]] == [], reports[model]


def test_bad_weights_get_their_hints(tmp_path):
    import torch

    write(tmp_path, {"net.py": "import torch\nclass Net(torch.nn.Module):\n    pass"})
    torch.save(torch.nn.Linear(1, 1).state_dict(), tmp_path / "mismatch.pt")
    torch.save(torch.nn.Linear(1, 1), tmp_path / "pickled.pt")
    done = relight("check", "mismatch.pt", "pickled.pt", "--model-file", "net.py", cwd=tmp_path)
    before, _, after = done.stdout.partition("pickled 1.0 FAILED")
    assert done.returncode == 1
    assert "The state dict does not match" in before
    assert "pass --trust-pickle" in after


def test_what_pack_writes_passes(tmp_path):
    write(tmp_path, {"shout.py": SHOUT})
    packed = relight("pack", "--model-name", "loud", "--handler", "shout.py", "-v", "2", cwd=tmp_path)
    done = relight("check", packed.stdout.strip(), cwd=tmp_path)
    assert (done.returncode, done.stdout.splitlines()[0]) == (0, "loud 2 passed")


def test_a_hung_handler_fails_the_check_with_its_line(tmp_path):
    hangs = "import time\ndef predict(batch):\n    time.sleep(600)"
    write_mar(tmp_path / "hangs.mar", hangs, config={"responseTimeout": 1})
    done = relight("check", "hangs.mar", "--sample", "hangs.mar", cwd=tmp_path)
    assert done.returncode == 1
    assert "handler.py:3" in done.stdout


@pytest.fixture
def deployment(tmp_path):
    (tmp_path / "store").mkdir()
    write_mar(tmp_path / "store/echo.mar", ECHO)
    write_mar(tmp_path / "store/first.mar", FIRST_ONLY)
    properties = """
        load_models=all
        job_queue_sise=10
        models={"first": {"1.0": {"marName": "first.mar", "batchSize": 4}}}
    """
    write(tmp_path, {"config.properties": properties, "sample.json": '{"a": 1}'})
    return tmp_path


def test_a_torchserve_deployment_is_checked_with_its_own_batch_sizes_and_left_as_it_was(deployment):
    before = set(deployment.rglob("*"))
    done = relight(
        "check", "config.properties", "--model-store", "store", "-s", "sample.json", cwd=deployment
    )
    assert done.returncode == 1
    assert done.stdout.endswith("1 of 2 passed. Failed: first 1.0\n")
    assert "job_queue_sise" in done.stderr
    assert set(deployment.rglob("*")) == before


def test_the_printed_toml_gives_the_same_deployment(deployment):
    toml = relight("check", "config.properties", "--model-store", "store", "--toml", cwd=deployment).stdout
    assert tomllib.loads(toml)["model_overrides"] == {"first": {"1.0": {"batch_size": 4}}}
    write(deployment, {"moved.toml": toml})
    done = relight("check", "moved.toml", "-s", "sample.json", cwd=deployment)
    assert done.stdout.endswith("1 of 2 passed. Failed: first 1.0\n")


def test_a_model_that_loads_only_once_fails_but_one_that_eats_its_own_files_gets_them_back(tmp_path):
    write_mar(tmp_path / "once.mar", "import os; os.mkdir('cache')\npredict = lambda batch: batch")
    eats = {"handler.py": "import os; os.remove('w.zip')\npredict = lambda batch: batch", "w.zip": ""}
    write_mar(tmp_path / "eats.mar", eats)
    reports = sections(relight("check", "once.mar", "eats.mar", cwd=tmp_path).stdout)
    assert "FAILED" in reports["once"] and "loads only once" in reports["once"]
    assert "FileExistsError" in reports["once"]
    assert "passed" in reports["eats"] and "rebuild" in reports["eats"]


def test_a_model_that_loads_twice_but_answers_only_after_the_first_load_fails(tmp_path):
    handler = """
        import os
        if not os.path.exists("cache"):
            os.mkdir("cache")
            table = {}
        predict = lambda batch: [table for _ in batch]
    """
    write_mar(tmp_path / "skips.mar", handler)
    write_war(tmp_path / "flow.war", CHAIN.replace("model.mar", "node.mar"))
    write_mar(tmp_path / "node.mar", handler)
    write(tmp_path, {"sample.json": "{}"})
    done = relight("check", "skips.mar", "flow.war", "-s", "sample.json", cwd=tmp_path)
    reports = {name: " ".join(text.split()) for name, text in sections(done.stdout).items()}
    assert done.returncode == 1
    assert "after its second load: NameError" in reports["skips"]
    assert "after its second load: Error executing model" in reports["flow"]
    assert "NameError" in reports["flow"]


def test_workflows_are_loaded_and_tried(tmp_path):
    write_mar(tmp_path / "model.mar", NODES)
    write_war(tmp_path / "good.war", CHAIN)
    write_war(
        tmp_path / "raises.war", CHAIN, textwrap.dedent(NODES) + "last = lambda data, _: data and 1 / 0"
    )
    write_war(tmp_path / "nameless.war", CHAIN.replace("last", "absent"))
    write_war(tmp_path / "modelless.war", CHAIN.replace("model.mar", "absent.mar"))
    write(tmp_path, {"sample.json": "{}"})
    wars = [f"{name}.war" for name in ("good", "raises", "nameless", "modelless")]
    done = relight("check", *wars, "-s", "sample.json", cwd=tmp_path)
    reports = sections(done.stdout)
    assert done.returncode == 1 and "1 of 4 passed" in done.stdout
    assert '["first", "model", "last"]' in reports["good"] and "rebuild" in reports["good"]
    assert "Error executing last" in reports["raises"] and "ZeroDivisionError" in reports["raises"]
    assert "its function absent" in reports["nameless"]
    assert "absent.mar is not in the model store" in reports["modelless"]


def test_a_deployment_is_warned_of_open_management_and_of_settings_for_no_model(deployment):
    properties = """
        management_address=http://0.0.0.0:8081
        disable_token_authorization=true
        workflow_store=store
        models={"echo": {"9.0": {"batchSize": 4}}}
    """
    write(deployment, {"config.properties": properties})
    write_war(deployment / "store/flow.war", "{dag: {first: [last]}}")
    done = relight("check", "config.properties", "--model-store", "store", cwd=deployment)
    assert done.stdout.endswith("3 of 3 passed.\n")
    assert "with no key" in done.stderr and "'echo' version '9.0' match no model" in done.stderr


def test_it_says_what_a_bad_input_does_to_a_batch_and_outlasts_a_move(tmp_path):
    moves = (
        "def predict(batch):\n    __builtins__['__import__']('signal').signal(10, print)\n    return batch"
    )
    write(tmp_path, {"sample.txt": "hello"})
    write_mar(tmp_path / "once.mar", moves, config={"batchSize": 2})
    write_mar(tmp_path / "twice.mar", SHOUT, config={"batchSize": 2, "splitFailedBatches": True})
    done = relight("check", "once.mar", "twice.mar", "--sample", "sample.txt", cwd=tmp_path)
    once, twice = (" ".join(sections(done.stdout)[name].split()) for name in ("once", "twice"))
    assert done.returncode == 0, done.stdout
    assert "fails its whole batch" in once and "`splitFailedBatches: true`" in once and "moved" in once
    assert "bad input fails alone" in twice


def test_lazy_models_and_handlers_with_two_stages_pass(tmp_path):
    staged = "def prepare(text):\n    return text * 2\n" + textwrap.dedent(SHOUT)
    config = """
        lazy = true
        workflow_store = "."
        load_workflows = ["flow.war"]
        models = [
            {name = "lazy", handler = "shout.py"},
            {name = "prepares", handler = "staged.py", lazy = false},
            {name = "helped", handler = "staged.py", preprocess_workers = 2},
            {name = "helped_batches", handler = "staged.py", preprocess_workers = 2, batch_size = 4},
        ]
    """
    write(tmp_path, {"shout.py": SHOUT, "staged.py": staged, "config.toml": config, "sample.txt": "{}"})
    write_mar(tmp_path / "model.mar", NODES)
    write_war(tmp_path / "flow.war", CHAIN)
    done = relight("check", "--model-store", ".", "-s", "sample.txt", cwd=tmp_path)
    assert done.stdout.endswith("5 of 5 passed.\n"), done.stdout + done.stderr
    reports = sections(done.stdout)
    assert '["first", "model", "last"]' in reports["flow"]
    for name in "lazy", "prepares", "helped", "helped_batches":
        assert "batch of 2 yes, with the same answers" in reports[name], reports[name]


def test_models_that_fall_asleep_during_the_check_pass(tmp_path):
    write(tmp_path, {"config.toml": "lazy = true\nidle_timeout = 0.01", "sample.json": "{}"})
    write_mar(tmp_path / "model.mar", NODES)
    write_war(tmp_path / "flow.war", CHAIN)
    done = relight("check", "model.mar", "flow.war", "-s", "sample.json", cwd=tmp_path)
    assert done.stdout.endswith("2 of 2 passed.\n"), done.stdout + done.stderr
