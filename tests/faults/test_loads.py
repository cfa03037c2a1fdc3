import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.faulty import FAULTY, Model, error_of, line_of
from tests.support.server import Server, wait_for, write_mar

BROKEN = """
    class Handler:
        def initialize(self, context):
            raise KeyError("no such layer")

        def handle(self, data, context):
            pass
"""
HANGS_ON_IMPORT = "import time\ntime.sleep(3600)"


def health(server):
    return [server.client.get(path).status_code for path in ("/livez", "/ping", "/readyz")]


def test_a_failed_synchronous_registration_names_its_cause_and_is_undone(server, isolation):
    write_mar(server.store / "broken.mar", BROKEN, config={"isolation": isolation})
    cause = "KeyError: 'no such layer' (at "
    message = error_of(server.register("broken.mar", initial_workers=1), 500)
    assert cause in message and f"handler.py:{line_of(BROKEN, 'raise')})" in message
    server.wait_log(cause)
    assert server.client.get("/models/broken").status_code == 404


def test_a_missing_import_names_the_package(server, isolation):
    write_mar(server.store / "needy.mar", "import not_installed.sub", config={"isolation": isolation})
    message = error_of(server.register("needy.mar", initial_workers=1), 500)
    assert "the package 'not_installed'" in message and "handler.py:1" in message


def test_a_syntax_error_names_its_line(server):
    write_mar(server.store / "typo.mar", "x = 1\ndef handle(:\n")
    message = error_of(server.register("typo.mar", initial_workers=1), 500)
    assert "SyntaxError" in message and "handler.py:2" in message


def test_a_child_that_dies_while_loading_is_a_failed_load(server):
    write_mar(server.store / "dies.mar", "import os\nos.abort()")
    message = error_of(server.register("dies.mar", initial_workers=1), 500)
    assert "SIGABRT" in message and "handler.py:2" in message


def test_a_load_whose_folder_has_gone_says_so(server, isolation):
    folder = server.store / f"gone-{isolation}"
    folder.mkdir()
    (folder / "handler.py").write_text("import sys\ndef predict(batch): sys.exit(1)")
    (folder / "model-config.yaml").write_text(f"isolation: {isolation}")
    assert server.register(folder.name, initial_workers=1).is_success
    moved = folder.rename(folder.with_suffix(".moved"))
    error_of(server.predict(folder.name, json=1), 500)
    failure = wait_for(lambda: server.describe(folder.name)["failures"][1:], "a failed load")[0]
    assert (failure["kind"], failure["type"]) == ("load", "FileNotFoundError")
    assert folder.name in failure["message"]
    assert server.admin.delete(f"/models/{folder.name}").is_success
    shutil.rmtree(moved)


def test_a_start_up_model_that_never_loads_stays_listed_is_tried_by_one_worker_and_is_given_up_on():
    server = Server({"default_workers_per_model": 20})
    write_mar(server.store / "broken.mar", BROKEN, config={"maxRetryTimeoutInSec": 2})
    with server:
        server.wait_log("giving up")
        description = server.describe("broken")
        assert (description["status"], description["workers"]) == ("FAILED", [])
        causes = [(f["type"], os.path.basename(f["file"]), f["line"]) for f in description["failures"]]
        assert 2 <= len(causes) <= 3 and set(causes) == {("KeyError", "handler.py", line_of(BROKEN, "raise"))}
        assert [model["modelName"] for model in server.client.get("/models").json()["models"]] == ["broken"]
        assert "failed to load (KeyError)" in error_of(server.predict("broken"), 503)
        assert health(server) == [200, 500, 503]


def test_default_workers_times_torch_threads_fit_the_cpu_quota():
    server = Server()
    source = "import torch\ndef handle(data, context): return [torch.get_num_threads()]"
    write_mar(server.store / "m.mar", source)
    with server:
        server.wait_ready("m")
        quota = int(server.log.partition("CPU quota of ")[2].split()[0])
        assert server.predict("m").json() == quota <= os.cpu_count()
        server.admin.put("/models/m", params={"min_worker": 2, "synchronous": True})
        assert {server.predict("m").json() for _ in range(6)} == {max(1, quota // 2)}


def test_a_failed_registration_in_the_background_does_not_fail_the_health_checks(server):
    write_mar(server.store / "later.mar", BROKEN)
    assert server.register("later.mar", initial_workers=1, synchronous=False).status_code == 202
    wait_for(lambda: server.describe("later")["status"] == "FAILED")
    assert health(server) == [200, 200, 200]
    assert server.admin.delete("/models/later").status_code == 200


def test_a_model_that_has_served_is_unhealthy_while_it_cannot_load_and_then_comes_back(
    server, deploy, isolation, gate
):
    model = deploy(isolation=isolation, maxRetryTimeoutInSec=1, handler={"broken_while": str(gate)})
    gate.touch()
    error_of(model.ask("sys_exit"), 500)
    wait_for(lambda: [failure["kind"] for failure in model.describe()["failures"]].count("load") >= 3)
    assert health(server) == [200, 500, 503]
    assert model.name in server.client.get("/ping").text
    assert "failed to load (OSError)" in error_of(model.ask(), 503)
    gate.unlink()
    wait_for(lambda: model.ask().is_success, "the model to come back")
    assert health(server) == [200, 200, 200]


def test_a_rebuild_in_progress_is_healthy_and_its_full_queue_says_loading(server, deploy, isolation, gate):
    model = deploy(isolation=isolation, jobQueueSize=1, handler={"loading_while": str(gate)})
    gate.touch()
    error_of(model.ask("sys_exit"), 500)
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(model.ask, n=1)
        model.wait_queued(1)
        assert "is loading" in error_of(model.ask(), 503)
        assert health(server) == [200, 200, 200]
        gate.unlink()
    assert waiting.result().json()["n"] == 1


def test_readyz_waits_for_the_start_up_models(gate):
    server = Server()
    gate.touch()
    write_mar(server.store / "slow.mar", FAULTY, config={"handler": {"loading_while": str(gate)}})
    with server:
        assert health(server) == [200, 200, 503]
        gate.unlink()
        wait_for(lambda: health(server) == [200, 200, 200])


def test_the_startup_timeout_ends_a_hung_load_and_others_still_load_and_serve(isolation):
    with Server() as server:
        serving = Model(server)
        write_mar(
            server.store / "hung.mar", HANGS_ON_IMPORT, config={"isolation": isolation, "startupTimeout": 1}
        )
        message = error_of(server.register("hung.mar", initial_workers=1), 500)
        assert "startupTimeout (1 s)" in message and "handler.py:2" in message
        assert serving.answer(n=1)["n"] == 1
        if isolation == "thread":
            assert "earlier load hung" in Model(server).wait_placed("process")
        assert Model(server, isolation="thread").answer(n=2)["n"] == 2


def test_a_slow_load_is_not_held_to_the_response_timeout(deploy, isolation):
    source = "import time\ntime.sleep(0.7)\ndef handle(data, context): return [1]"
    model = deploy(source, isolation=isolation, responseTimeout=0.4)
    assert model.answer() == 1


def test_a_registration_that_cannot_get_its_turn_goes_to_a_process(server, deploy, gate, tmp_path):
    gate.touch()
    config = {"handler": {"loading_while": str(gate)}}
    write_mar(
        server.store / "hog.mar", f"open({str(tmp_path / 'began')!r}, 'w')\nif 1:{FAULTY}", config=config
    )
    server.register("hog.mar", initial_workers=1, synchronous=False)
    wait_for((tmp_path / "began").exists)
    assert "take turns" in deploy().wait_placed("process")
    gate.unlink()
    server.wait_ready("hog")


def test_warm_up_samples_run_before_a_worker_is_ready(server, isolation, tmp_path):
    files = {"handler.py": FAULTY, "sample.json": f'{{"n": "warm", "seen": "{tmp_path / "seen"}"}}'}
    server.deploy(f"warm-{isolation}", files, config={"isolation": isolation, "warmup": ["sample.json"]})
    assert (tmp_path / "seen").read_text() == "warm\n"


def test_a_failing_warm_up_sample_fails_the_load(server):
    files = {"handler.py": FAULTY, "sample.json": '{"do": "fail"}'}
    write_mar(server.store / "cold.mar", files, config={"warmup": ["sample.json"]})
    message = error_of(server.register("cold.mar", initial_workers=1), 500)
    assert "ValueError" in message and "warm-up sample sample.json" in message


def test_trust_pickle_covers_a_handlers_own_torch_load_and_no_other_models(server, deploy):
    source = """
        import io, fractions, torch

        torch.save(fractions.Fraction(1, 2), file := io.BytesIO())
        half = torch.load(io.BytesIO(file.getvalue()))

        def handle(data, context):
            return data and [float(half)]
    """
    assert deploy(source, trustPickle=True).answer() == 0.5
    write_mar(server.store / "untrusted.mar", source)
    assert "UnpicklingError" in error_of(server.register("untrusted.mar", initial_workers=1), 500)


@pytest.mark.parametrize("method", ["forkserver", "spawn"])
def test_workers_still_start_once_the_working_directory_is_gone(method):
    with Server({"start_method": method}) as server:
        server.home.rmdir()
        for isolation in ("process", "thread"):
            assert Model(server, isolation=isolation).answer(n=1)["n"] == 1
