"""No process of an engine outlives relight. `make test-macos-path` runs these on macOS's path too."""

import contextlib
import itertools
import os

import psutil
import pytest

from tests.app.cli.commands import RELIGHT
from tests.support.server import Server, wait_for
from tests.workers.handling.engine.support import declared, engine_of, wait_gone
from workers import host


def processes_of(server):
    """The keeper, and then all of the engine's."""
    keeper = engine_of(server, "chat").parent()
    family = keeper.children(recursive=True)
    assert len(family) == 2 + host.LINUX
    return [keeper, *family]


def test_an_engine_ends_with_its_child_its_server_and_the_supervisor():
    # Only Linux lets the keeper adopt a process that has left both its group and its parent.
    server = Server({"models": [declared("chat", "--fork", *["--daemon"] * host.LINUX)]})
    server.command = [RELIGHT, "serve", "--port", str(server.port)]
    with server:
        for victim in "child", "server":
            keeper, *_ = family = processes_of(server)
            (keeper.parent() if victim == "child" else server.server_processes()[0]).kill()
            wait_gone(family)
            server.wait_ready("chat")
        family = processes_of(server)
        server.process.kill()
        wait_gone(family)
        assert list(server.tmp.glob("relight-engine-*")) == []


@pytest.mark.skipif(not host.LINUX, reason="on macOS, one of our processes must be left to do it")
def test_an_engine_ends_when_all_of_our_processes_are_killed_at_once():
    with Server({"models": [declared("chat", "--fork")]}) as server:
        engine = engine_of(server, "chat")
        family = [engine, *engine.children()]
        ours = list(itertools.takewhile(lambda each: each.pid != os.getpid(), engine.parents()))
        for process in ours:
            process.suspend()
        wait_for(lambda: all(each.status() == psutil.STATUS_STOPPED for each in ours))
        for process in ours:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        wait_gone(family)
