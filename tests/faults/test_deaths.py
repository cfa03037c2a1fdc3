import os
import signal
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from tests.support.faulty import FAULTY, Model, error_of, line_of
from tests.support.server import Server, is_gone, wait_for


def check_death(model, gate, death, told):
    with model.queued(gate, [{"do": death}, {"n": 1}]) as (fatal, behind):
        pass
    assert told in error_of(fatal.result(), 500)
    assert behind.result().json()["n"] == 1
    assert model.last_failure()["kind"] == "death"


def test_sys_exit_fails_only_its_batch(deploy, isolation, gate):
    model = deploy(isolation=isolation)
    check_death(model, gate, "sys_exit", "sys.exit")
    assert model.last_failure()["line"] == line_of(FAULTY, "sys.exit(3)")


@pytest.mark.parametrize("start_method", ["forkserver", "spawn"])
class TestChildren:
    @pytest.fixture(scope="class")
    @staticmethod
    def servers():
        with Server({"start_method": "forkserver"}) as forking, Server({"start_method": "spawn"}) as spawning:
            yield {"forkserver": forking, "spawn": spawning}

    @pytest.fixture
    def server(self, servers, start_method):
        return servers[start_method]

    def test_a_child_is_started_as_configured(self, server, deploy, start_method):
        child = psutil.Process(deploy(isolation="process").answer()["pid"])
        assert child.parent().ppid() == server.process.pid
        assert (child.cmdline() == child.parent().cmdline()) == (start_method == "forkserver")

    def test_os_exit_is_explained_and_the_last_words_reach_the_log(self, server, deploy, gate):
        check_death(deploy(isolation="process"), gate, "os_exit", "exited with code 7")
        server.wait_log("last words")

    def test_sigkill_is_explained(self, deploy, gate):
        model = deploy(isolation="process")
        check_death(model, gate, "sigkill", "SIGKILL")
        assert "out of memory" in model.last_failure()["message"]

    def test_a_segfault_is_explained_with_its_stack(self, deploy, gate):
        model = deploy(isolation="process")
        check_death(model, gate, "segfault", "SIGSEGV")
        assert model.last_failure()["line"] == line_of(FAULTY, "string_at")
        assert "ctypes.string_at(0)" in model.last_failure()["traceback"]

    def test_a_death_is_noticed_without_traffic(self, deploy):
        model = deploy(isolation="process")
        pid = model.answer()["pid"]
        os.kill(pid, signal.SIGKILL)
        assert model.last_failure()["type"] == "SIGKILL"
        model.wait_placed("process")
        assert model.describe()["workers"][0]["pid"] != pid

    def test_a_request_that_the_dead_child_never_read_goes_to_the_next(self, deploy):
        model = deploy(isolation="process")
        child = psutil.Process(model.answer()["pid"])
        child.suspend()
        wait_for(lambda: child.status() == psutil.STATUS_STOPPED)
        with ThreadPoolExecutor() as pool:
            response = pool.submit(model.ask, n=1)
            wait_for(lambda: model.describe()["workers"][0]["busy"])
            child.kill()
        # Only Linux tells a peer that closed with data unread from one that had read it.
        assert response.result().status_code in ((200,) if psutil.LINUX else (200, 500))

    def test_a_dying_childs_output_reaches_the_log_whole(self, server, deploy):
        source = """
            import os
            def handle(data, context):
                if data:
                    for n in range(3000):
                        print(f"python line {n}")
                    os.write(2, b"native \\xff line\\n")
                    os.abort()
        """
        model = deploy(source)
        response = model.ask()
        assert "SIGABRT" in error_of(response, 500)
        server.wait_log("native \ufffd line")
        assert server.log.count(f"request={response.headers['x-request-id']} python line") == 3000

    def test_children_do_not_outlive_a_killed_server_even_when_holding_the_gil(self, start_method, tmp_path):
        with Server({"start_method": start_method}) as server, ThreadPoolExecutor() as pool:
            model = Model(server, isolation="process")
            Model(server, isolation="process")
            pool.submit(model.ask, "hold_gil", seconds=3600, seen=tmp_path / "seen")
            wait_for((tmp_path / "seen").exists)
            family = psutil.Process(server.process.pid).children(recursive=True)
            assert len(family) >= 2
            server.process.kill()
            wait_for(lambda: all(map(is_gone, family)), "the children to go", timeout=30)


def test_a_child_that_keeps_dying_unused_is_restarted_more_and_more_slowly(deploy):
    source = """
        import os, threading
        def handle(data, context):
            threading.Timer(0.2, os._exit, [1]).start()
    """
    model = deploy(source)
    wait_for(lambda: model.describe()["restarts"] >= 3)
    wait_for(lambda: model.describe()["workers"] == [], "a pause between restarts")
