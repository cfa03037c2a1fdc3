"""The torchserve command, as scripts use it."""

import http.server
import json
import os
import signal
import socket
import ssl
import subprocess
import sys
import threading

import httpx
import psutil
import pytest

from app.cli.torchserve.pidfile import JAVA_MAIN
from tests.conformance.harness import Server, server_command, wait_for, write_mar
from tests.support.server import at_noon

PRINTS = "def handle(data, context):\n    print('handling', flush=True)\n    return ['hello']"


class Shell:
    """Runs the command in a folder that has a config.properties with free ports."""

    def __init__(self, server):
        self.server = server
        self.home = server.home
        self.output = server.root / "output"
        inherited = {key: text for key, text in os.environ.items() if not key.startswith(("TS_", "RELIGHT_"))}
        folders = {"TMPDIR": server.tmp, "XDG_STATE_HOME": server.root / "state", "LOG_LOCATION": "logs"}
        self.env = inherited | folders | at_noon()
        self.configure()

    def configure(self, **changes):
        properties = {**self.server.properties, "model_store": self.server.store, **changes}
        (self.home / "config.properties").write_text("".join(f"{k}={v}\n" for k, v in properties.items()))

    def popen(self, *args, **options):
        return subprocess.Popen([*server_command(), *args], cwd=self.home, env=self.env, **options)

    def run(self, *args):
        """Return the status and the output. Not through a pipe, which a detached server would hold open."""
        with self.output.open("w") as output:
            status = self.popen(*args, stdout=output, stderr=output).wait()
        return status, self.output.read_text()

    def process(self):
        return psutil.Process(int((self.server.tmp / ".model_server.pid").read_text()))


@pytest.fixture
def shell():
    shell = Shell(Server())
    yield shell
    shell.run("--stop")
    shell.server.close()


def test_version_and_stop_import_nothing_heavy(tmp_path):
    for flag, expected in (
        ("--version", "TorchServe Version is 0.12.0"),
        ("--stop", "TorchServe is not currently running."),
    ):
        command = [sys.executable, "-X", "importtime", "-m", "app.cli.torchserve", flag]
        result = subprocess.run(
            command, env=os.environ | {"TMPDIR": tmp_path}, capture_output=True, text=True, check=True
        )
        assert result.stdout == f"{expected}\n"
        assert not any(name in result.stderr for name in ("pydantic", "uvicorn", "numpy"))


def test_start_detaches_with_its_ports_open_and_outlives_its_terminal_until_stop(shell):
    server = shell.server
    write_mar(server.store / "m.mar", {"handler.py": PRINTS})
    (shell.home / "app.py").write_text("raise SystemExit('the user has an app.py of their own')")
    shell.configure(vmargs="-Xmx1g", job_que_size=1)
    with shell.popen(
        "--start", "--models", "m.mar", stdout=subprocess.PIPE, stderr=subprocess.STDOUT
    ) as start:
        assert start.wait() == 0  # Leaving the block closes the pipe.

    assert server.inference.get("/ping").status_code == server.metrics.get("/metrics").status_code == 200
    assert server.management.get("/models").status_code == 400
    assert server.inference.get("/models").status_code == server.metrics.get("/models").status_code == 404
    key = json.loads((shell.home / "key_file.json").read_text())["inference"]["key"]
    wait_for(lambda: server.predict("m", headers={"Authorization": f"Bearer {key}"}).text == "hello")
    assert JAVA_MAIN in shell.process().cmdline()
    status, output = shell.run("--start")
    assert status == 1 and "already running" in output

    assert shell.run("--stop") == (0, "TorchServe has stopped.\n")
    assert not (shell.home / "key_file.json").exists()
    with pytest.raises(httpx.ConnectError):
        server.inference.get("/ping")
    log = (shell.home / "logs/ts_log.log").read_text()
    assert "handling" in log and "'job_que_size' is not used" in log and log.count("vmargs") == 1
    assert key not in log


def test_the_line_that_scripts_wait_for_comes_once_the_models_are_in_a_snapshot(shell):
    write_mar(archive := shell.home / "m.mar", {"handler.py": PRINTS})
    released = threading.Event()

    class SlowStore(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            released.wait()
            self.send_response(200)
            self.end_headers()
            self.wfile.write(archive.read_bytes())

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), SlowStore) as store:
        threading.Thread(target=store.serve_forever, daemon=True).start()
        status, output = shell.run("--start", "--models", f"http://127.0.0.1:{store.server_port}/m.mar")
        released.set()
        assert status == 0 and "Model server started" not in output
        wait_for(lambda: "Model server started" in shell.output.read_text())
        store.shutdown()
    (snapshot,) = (shell.home / "logs/config").glob("*-startup.cfg")
    assert "m.mar" in snapshot.read_text().partition("model_snapshot")[2]


@pytest.mark.parametrize("mode", ["--start", "--foreground"])
def test_a_start_that_fails_gives_the_cause_and_a_non_zero_status(shell, mode):
    with socket.create_server(("127.0.0.1", shell.server.ports["metrics"])):
        status, output = shell.run(mode)
    assert status == 1 and "Traceback" not in output
    assert f"Cannot listen on {shell.server.url('metrics')}" in output and "in use" in output


def test_the_model_store_is_required(shell):
    shell.configure(model_store="")
    status, output = shell.run("--foreground")
    assert status == 1 and "--model-store" in output


def test_a_stale_pid_is_never_signalled(shell):
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as bystander:
        (shell.server.tmp / ".model_server.pid").write_text(str(bystander.pid))
        assert shell.run("--stop") == (0, "TorchServe is not currently running.\n")
    assert bystander.returncode == 0


@pytest.mark.parametrize("signum", [signal.SIGTERM, signal.SIGINT])
def test_a_container_keeps_tls_and_unix_listeners_in_the_foreground_and_exits_cleanly(shell, signum):
    secure, path = shell.server.url("inference").replace("http:", "https:"), shell.home / "admin.sock"
    with socket.socket(socket.AF_UNIX) as stale:
        stale.bind(str(path))
    shell.configure(inference_address=secure, management_address="unix:admin.sock", state_dir="state")
    shell.env["RELIGHT_FOREGROUND"] = "1"
    with shell.popen(
        "--start", "--dt", stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ) as process:
        try:
            assert any("Serving inference" in line for line in process.stdout)
            assert shell.process().pid == process.pid
            trusted = ssl.create_default_context(cafile=shell.home / "state/self-signed.crt")
            assert httpx.get(f"{secure}/ping", verify=trusted, trust_env=False).status_code == 200
            with httpx.Client(transport=httpx.HTTPTransport(uds=str(path)), trust_env=False) as admin:
                assert admin.get("http://localhost/models").json() == {"models": []}
        finally:
            process.send_signal(signum)
            output = process.communicate()[0]
    assert process.returncode == 0 and "Traceback" not in output and not path.exists()
