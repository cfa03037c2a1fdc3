"""What a server keeps through a crash, and when files vanish under it."""

import shutil
import signal

import pytest

from tests.app.workflows import support as workflows
from tests.support.server import Server, wait_for, write_mar

VERSION = "def handle(data, context): return [context.manifest['model']['modelVersion']]"
READS = {
    "handler.py": """
        import os

        def handle(data, context):
            if data and data[0]["body"] == b"exit":
                os._exit(1)
            return [open(os.path.join(context.system_properties["model_dir"], "words.txt")).read()]
    """,
    "words.txt": "hello",
}


def test_after_a_crash_the_next_server_has_what_the_last_one_had_with_snapshots_off(tmp_path):
    settings = {"snapshots": False, "load_models": ["kept.mar", "removed.mar"]}
    server = Server(settings, env={"RELIGHT_RUN_DIR": tmp_path})
    for name in "kept", "removed":
        write_mar(server.store / f"{name}.mar", VERSION)
    with server:
        for version in "1.0", "2.0":
            server.deploy("m", VERSION, {"batch_size": 3}, version=version)
        workflows.deploy(server, "flow", "dag: {first: [last]}")
        server.admin.put("/models/m/2.0/set-default").raise_for_status()
        server.admin.put("/models/kept", params={"min_worker": 2}).raise_for_status()
        server.admin.delete("/models/removed").raise_for_status()
        server.stop(signal.SIGKILL)

        server.start()
        assert (server.predict("m").text, server.describe("m")["batchSize"]) == ("2.0", 3)
        assert workflows.run(server, "flow").json()["path"] == ["first", "last"]
        assert server.predict("removed").status_code == 404
        server.wait_ready("kept", 2)
        server.stop()

        server.env = {}
        server.start()
        assert (server.predict("m").status_code, server.predict("removed").text) == (404, "1.0")


@pytest.fixture(scope="module")
def server():
    server = Server({"isolation": "process", "model_overrides": {"reads": {"7.0": {"batch_size": 2}}}})
    server.settings["metrics_config"] = metrics = server.root / "metrics.yaml"
    metrics.write_text("model_metrics: {}")
    write_mar(server.store / "reads.mar", READS)
    with server:
        yield server


def unpacked(server, name):
    return list(server.tmp.glob(f"relight-models-*/*/{name}"))


def test_settings_for_a_version_that_is_not_there_get_a_warning(server):
    server.wait_log("The settings for model 'reads' version '7.0' match no model; reads has version 1.0")


def test_a_rebuilt_worker_finds_the_files_that_had_vanished(server):
    server.wait_ready("reads")
    server.settings["metrics_config"].unlink()
    for file in [*unpacked(server, "handler.py"), *unpacked(server, "metrics.yaml")]:
        file.unlink()
    assert server.predict("reads", content=b"exit").is_server_error
    assert server.predict("reads").text == "hello"


def test_a_running_worker_gets_its_folder_back_when_the_temporary_folder_is_emptied(server):
    server.wait_ready("reads")
    workflows.deploy(server, "flow", "dag: {first: [last]}")
    for folder in server.tmp.iterdir():
        folder.rename(server.root / folder.name)
    for model in "reads", "flow__first", "flow__last":  # The functions share one folder.
        server.wait_log(f"{model}/1.0 Its folder had vanished, and was made again")
    assert workflows.run(server, "flow").is_success
    assert server.predict("reads").text == "hello"
    server.deploy("later", VERSION)


def test_a_model_is_never_restored_from_an_archive_that_has_changed(server):
    server.deploy("swapped", {"handler.py": VERSION, "marker": ""})
    write_mar(server.store / "swapped.mar", "def handle(data, context): return ['another model']")
    shutil.rmtree(unpacked(server, "marker")[0].parent)
    (warning,) = wait_for(lambda: server.admin.get("/models").json().get("warnings"), "a warning")
    assert "swapped.mar has changed since it was unpacked" in warning
    assert server.predict("swapped").text == "1.0"
    server.admin.delete("/models/swapped").raise_for_status()
    assert "warnings" not in server.admin.get("/models").json()
