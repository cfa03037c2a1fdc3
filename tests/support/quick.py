"""`pytest --quick` runs the tests that need no server, and finds them without a marker or a list.

A test's server gets its port from `free_ports`, so a test that asks for one is left out at that moment.
So is one that runs `relight check` or `run`, which is a server without its ports: it has workers of its own.
A test that reaches a server in some other way fails, so that it cannot make the quick run slow unnoticed.
"""

import contextlib
import functools
import socket
import subprocess
from pathlib import Path

import psutil
import pytest

from tests.conformance import harness

REASON = "it needs a server"


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="leave out each test that needs a server")


def pytest_configure(config):
    if config.getoption("quick"):
        harness.free_ports = leave_out
        subprocess.run = functools.partial(run_unless_a_check, subprocess.run)
        socket.socket.connect = connect_unless_to_a_server


@pytest.hookimpl(tryfirst=True)
def pytest_report_teststatus(report):
    """Count them apart from the tests that are skipped for a reason that someone should read."""
    if report.skipped and REASON in str(report.longrepr):
        return "with a server, left out", "", "LEFT OUT"
    return None


def leave_out(_count):
    pytest.skip(REASON)


def run_unless_a_check(run, args, **options):
    match args:
        case [program, "check" | "run", *_] if Path(program).name == "relight":
            pytest.skip(REASON)
    return run(args, **options)


def connect_unless_to_a_server(sock, address):
    """A mock in the test's own process may listen. A process that the test started may not."""
    if sock.family in (socket.AF_INET, socket.AF_INET6) and address[1] in ports_of_children():
        pytest.fail(
            "This test started a server. Take its port from `free_port`, so that --quick leaves it out."
        )
    super(socket.socket, sock).connect(address)


def ports_of_children():
    for child in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            yield from (each.laddr.port for each in child.net_connections() if each.status == "LISTEN")
