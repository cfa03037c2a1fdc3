"""`relight serve --reload`."""

import json

import pytest

from tests.app.cli.commands import Serve, write
from tests.app.workflows.support import write_war
from tests.support.server import wait_for, write_mar

pytestmark = pytest.mark.slow


def says(text):
    return f"def predict(batch):\n    return [{text!r}] * len(batch)\n"


STEPS = """
def first(data, context): return data and ["old"]
def second(data, context): return data and [bytes(data[0]["body"])]
def third(data, context): return data and [bytes(data[0]["body"]).upper()]
"""
NAMES = ["edited", "broken", "bystander", "replaced", "deleted", "unloadable", "child", "imports", "weighted"]
NAMES += ["by_name"]
FILES = {f"{name}.py": says("old") for name in NAMES} | {
    "unloadable.py": "def predict(batch",
    "child.py": "import os; os.environ['A'] = '1'\n" + says("old"),
    "imports.py": "import words\ndef predict(batch):\n    return [words.WORD]",
    "words.py": "WORD = 'old'",
    "by_name.py": "from ts.handler_utils.utils import import_class\nPlugin = import_class('plugin.Plugin')\n"
    "def predict(batch):\n    return [Plugin.word]",
    "plugin.py": "class Plugin: word = 'old'",
    "weighted.py": "WORD = open('weights.bin').read()\ndef predict(batch):\n    return [WORD]",
    "weights.bin": "old",
    "bystander.py": "NAMES = ['edited', 'words']\n" + says("old"),
    "flow/WAR-INF/MANIFEST.json": json.dumps(
        {"workflow": {"workflowName": "flow", "specFile": "spec.yaml", "handler": "steps.py"}}
    ),
    "flow/spec.yaml": "dag: {first: [second]}",
    "flow/steps.py": STEPS,
}


@pytest.fixture(scope="module")
def server():
    archives = "packed.mar", "corrupt.mar", "flow", "mended.war"
    server = Serve(*(f"{name}.py" for name in NAMES), *archives, "--reload", files=FILES)
    (server.home / "mended.war").write_text("not a zip")
    write_mar(server.home / "packed.mar", says("old"))
    (server.home / "corrupt.mar").write_text("not a zip")
    with server:
        yield server


def becomes(server, model, text):
    """Meanwhile every request gets the old answer or the new."""

    def changed():
        answer = server.predict(model).text
        assert answer in ("old", text)
        return answer == text

    wait_for(changed, f"{model} to say {text}")


def test_an_edit_swaps_one_model_and_no_other(server):
    before = server.describe("bystander")["workers"][0]["id"]
    write(server.home, {"edited.py": says("new")})
    becomes(server, "edited", "new")
    assert server.wait_ready("bystander")["workers"][0]["id"] == before


@pytest.mark.parametrize(
    ("model", "file"),
    [("child", "child.py"), ("imports", "words.py"), ("by_name", "plugin.py"), ("weighted", "weights.bin")],
)
def test_an_edit_of_the_same_size_to_any_of_its_files_counts(server, model, file):
    write(server.home, {file: FILES[file].replace("old", "new")})
    becomes(server, model, "new")


def test_a_broken_edit_prints_its_traceback_and_the_old_code_serves_until_it_is_mended(server):
    write(server.home, {"broken.py": "raise ValueError('half an edit')"})
    server.wait_log("broken/1.0 Not reloaded; the previous code keeps serving")
    assert "    raise ValueError('half an edit')" in server.log
    assert server.predict("broken").text == "old"
    assert "Failed to load (giving up)" in server.log  # Until the next edit, rather than again and again.
    assert server.client.get("/livez").status_code == 200
    write(server.home, {"broken.py": says("mended")})
    becomes(server, "broken", "mended")


def test_an_editor_may_save_by_renaming(server):
    for text in ("old", "new"):
        write(server.home, {"replaced.py.tmp": says(text)})
        (server.home / "replaced.py.tmp").replace(server.home / "replaced.py")
    becomes(server, "replaced", "new")


def test_a_deleted_handler_serves_on_and_can_come_back(server):
    (server.home / "deleted.py").unlink()
    server.wait_log("deleted/1.0 Not reloaded")
    write(server.home, {"deleted.py": says("back")})
    becomes(server, "deleted", "back")


def test_a_repacked_archive_is_reloaded(server):
    write_mar(server.home / "packed.mar", says("new"))
    becomes(server, "packed", "new")


def test_models_that_were_broken_from_the_start_serve_once_mended(server):
    write(server.home, {"unloadable.py": says("mended")})
    write_mar(server.home / "corrupt.mar", says("mended"))
    for model in ("unloadable", "corrupt"):
        wait_for(lambda model=model: server.predict(model).text == "mended", model)


def test_a_workflow_follows_its_functions_and_its_graph_and_survives_a_broken_edit(server):
    def answers(text):
        wait_for(lambda: server.client.post("/wfpredict/flow").text == text, f"the workflow to say {text}")

    assert f"{server.url}/wfpredict/flow" in server.log
    answers("old")
    write(server.home, {"flow/steps.py": STEPS.replace("old", "new")})
    answers("new")
    write(server.home, {"flow/spec.yaml": "dag: {first: [absent]}"})
    server.wait_log("flow Not reloaded; the previous code keeps serving")
    assert server.client.post("/wfpredict/flow").text == "new"
    write(server.home, {"flow/spec.yaml": "dag: {first: [third]}"})
    answers("NEW")
    wait_for(lambda: server.admin.get("/models/flow__second").status_code == 404, "the old node to go")


def test_a_workflows_archive_is_served_once_mended_and_reloaded_when_repacked(server):
    for text in "old", "new":
        write_war(server.home / "mended.war", "dag: {first: [second]}", STEPS.replace("old", text))
        wait_for(lambda text=text: server.client.post("/wfpredict/mended").text == text, text)
