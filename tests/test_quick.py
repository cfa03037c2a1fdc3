"""Which tests `make test-quick` runs."""

import subprocess
import sys
import textwrap

from tests.support.server import ROOT

SAMPLES = """
    import socket, subprocess, sys
    import pytest
    from tests.conformance import harness
    from tests.support.server import Server

    @pytest.fixture(scope="module")
    def server():
        with Server() as running:
            yield running

    def test_with_nothing():
        assert True

    def test_with_a_mock():
        with socket.create_server(("127.0.0.1", 0)) as mock:
            socket.create_connection(mock.getsockname()).close()

    def test_with_a_shared_server(server):
        assert False

    def test_with_a_server_of_its_own():
        with harness.Server():
            assert False

    def test_with_a_check():
        subprocess.run(["relight", "check"], check=True)

    def test_with_a_hidden_server():
        code = "import socket; s = socket.create_server(('127.0.0.1', 0)); print(s.getsockname()[1]); input()"
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        with subprocess.Popen([sys.executable, "-uc", code], **pipes) as hidden:
            socket.create_connection(("127.0.0.1", int(hidden.stdout.readline()))).close()
"""


def test_a_test_that_needs_a_server_is_left_out_and_one_that_hides_a_server_fails(tmp_path):
    (tmp_path / "test_samples.py").write_text(textwrap.dedent(SAMPLES))
    command = [sys.executable, "-m", "pytest", "-p", "tests.support.quick", "--quick", "--tb=line"]
    env = {"PYTHONPATH": ROOT, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    output = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True).stdout
    assert "1 failed, 2 passed, 3 with a server, left out" in output
    assert "FAILED test_samples.py::test_with_a_hidden_server" in output
    assert "This test started a server" in output
