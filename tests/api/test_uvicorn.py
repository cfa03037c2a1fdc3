"""uvicorn's own options."""

from tests.support.faulty import Model
from tests.support.server import Server


def test_several_uvicorn_processes_are_refused_with_the_remedy():
    server = Server(args=["--workers", "2"])
    server._has_started = lambda: server.process.poll() is not None
    with server:
        server.wait_log("Pass --workers 1")
        assert "Traceback" not in server.log and not server.state.exists()


def test_the_pure_python_parser_and_loop_serve_threads_and_children():
    with Server(args=["--http", "h11", "--loop", "asyncio"]) as server:
        for isolation in "thread", "process":
            assert Model(server, isolation=isolation).answer(n=1)["n"] == 1


def test_children_start_under_uvicorns_reloader_and_unpacking_does_not_restart_it():
    with Server(args=["--reload"]) as server:
        assert Model(server, isolation="process").answer(n=1)["n"] == 1
        assert list(server.home.rglob("*.py")) == [] and "Reloading" not in server.log
