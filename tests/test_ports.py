"""The ports that the tests give their servers."""

import socket
import subprocess
import sys

from tests.support.server import ROOT, free_port

# More than a process has, so that it goes round them.
MANY = 1000


def test_a_port_that_is_not_bound_yet_is_not_given_again_soon():
    ports = [free_port() for _ in range(MANY)]
    assert all(port not in ports[index + 1 : index + 100] for index, port in enumerate(ports))


def test_two_test_processes_share_no_port():
    ours = {free_port() for _ in range(MANY)}
    code = f"from tests.support.server import free_port; print(*(free_port() for _ in range({MANY})))"
    theirs = set(map(int, subprocess.check_output([sys.executable, "-c", code], cwd=ROOT).split()))
    assert theirs and not ours & theirs


def test_a_port_in_use_is_passed_over():
    with socket.create_server(("127.0.0.1", free_port())) as taken:
        assert taken.getsockname()[1] not in {free_port() for _ in range(MANY)}
