"""`relight serve`, with each kind of target."""

import json
import os
import pty
import signal
import socket
import subprocess
import sys
import warnings

import pytest

from tests.app.cli.commands import RELIGHT, SHOUT, Serve, relight, write
from tests.support.server import ECHO, KEY, ROOT, free_port, write_mar

pytestmark = pytest.mark.slow

NET = """
    import torch

    class Net(torch.nn.Linear):
        def __init__(self):
            super().__init__(3, 2)
"""
GREETER = """
    def load(model_dir, config, device):
        global greeting
        greeting = f"{(model_dir / 'greeting.txt').read_text()}{config['mark']} on {device}"

    def predict(batch):
        return [{"greeting": greeting, "type": type(item).__name__} for item in batch]
"""
TWO_ENTRIES = """
    def first(batch):
        return ["first"] * len(batch)

    def second(batch):
        return ["second"] * len(batch)
"""


@pytest.fixture(scope="module")
def server():
    files = {
        **dict.fromkeys(["shout.py", "app.py", "workers.py", "my model.py"], SHOUT),
        "greeter/handler.py": GREETER,
        "greeter/greeting.txt": "Hello",
        "greeter/model-config.yaml": "mark: '!'",
        "two.py": TWO_ENTRIES,
        "broken.py": "import cv2_that_nobody_has",
    }
    targets = ["shout.py", "app.py", "workers.py", "my model.py", "greeter/handler.py", "broken.py"]
    server = Serve(*targets, "picked=two.py:second", "one.mar", "archives", files=files)
    (server.home / "archives").mkdir()
    for name in ("one", "archives/left", "archives/right"):
        write_mar(server.home / f"{name}.mar", ECHO)
    with server:
        yield server


def test_help_imports_neither_torch_nor_the_server():
    command = [sys.executable, "-X", "importtime", RELIGHT, "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "typer" in imported
    assert not imported & {"torch", "transformers", "starlette", "numpy"}
    assert all(f"  {name} " in done.stdout for name in ("serve", "check", "models", "pack"))


@pytest.mark.parametrize("model", ["shout", "app", "workers", "my_model"])
def test_the_printed_curl_line_works_whatever_the_handler_is_called(server, model):
    assert server.run_printed_curl(model) == "YOUR INPUT"


@pytest.mark.parametrize("model", ["one", "left", "right"])
def test_an_archive_and_a_folder_of_them_are_served(server, model):
    assert server.run_printed_curl(model) == "your input"


def test_each_model_is_announced_with_its_url_device_and_placement(server):
    assert f"shout 1.0 is ready\n  url        {server.url}/predictions/shout\n" in server.log
    assert "on cpu, in a thread, because" in server.log
    assert "on cpu, in a process, because its module 'app'" in server.log


def test_a_target_can_name_its_model_and_its_entry_point(server):
    assert server.predict("picked").text == "second"


def test_a_broken_model_is_explained_and_the_others_serve(server):
    assert "broken 1.0 failed to load" in server.log
    assert "pip install cv2_that_nobody_has" in server.log


@pytest.mark.parametrize(
    ("request_", "kind"),
    [
        ({"json": {"a": 1}}, "dict"),
        ({"content": "a", "headers": {"content-type": "text/plain"}}, "str"),
        ({"content": b"\xff"}, "bytes"),
        ({"files": {"data": b"\xff"}}, "bytes"),
    ],
)
def test_a_plain_handler_is_loaded_with_what_it_asks_for_and_gets_bare_bodies(server, request_, kind):
    assert server.predict("greeter", **request_).json() == {"greeting": "Hello! on cpu", "type": kind}


def test_models_shows_workers_and_last_errors(server):
    done = relight("models", server.url, cwd=server.home)
    table, errors = done.stdout.split("\nLast errors\n")
    rows = {line.split()[0]: line.split() for line in table.splitlines()}
    assert rows["shout"][:7] == ["shout", "1.0", "READY", "1/1", "thread", "on", "cpu"]
    assert rows["broken"][2] == "FAILED"
    assert "ModuleNotFoundError: its message needs the management key" in errors
    with_key = relight("models", server.url, "--key", KEY, cwd=server.home)
    assert "ModuleNotFoundError: No module named 'cv2_that_nobody_has'" in with_key.stdout


def test_models_sends_the_configured_key_only_to_the_configured_address(server):
    def failure(*args, **env):
        done = relight("models", "--json", *args, cwd=server.home, env=env)
        return next(m for m in json.loads(done.stdout)["models"] if m["modelName"] == "broken")["failures"][0]

    config = str(server.root / "config.toml")
    assert "traceback" in failure(RELIGHT_CONFIG=config, RELIGHT_INFERENCE_ADDRESS=server.url)
    assert "traceback" not in failure(server.url, RELIGHT_CONFIG=config)


def test_models_says_where_it_looked_for_a_server(tmp_path):
    with socket.socket() as not_listening:
        not_listening.bind(("127.0.0.1", 0))
        port = not_listening.getsockname()[1]
        done = relight("models", port, cwd=tmp_path)
    assert done.returncode == 1
    assert f"No server answers at http://127.0.0.1:{port}" in done.stderr


def test_model_files_named_in_toml_get_curl_lines_that_work():
    import torch

    names = ["scripted.pt", "exported.pt2", "converted.onnx", "wide.pt"]
    models = [{"url": f"home/{name}"} for name in names]
    models += [{"url": "home/state.pth", "model_file": "home/net.py"}, {"url": str(ROOT / "app/example")}]
    server = Serve(files={"net.py": NET}, settings={"models": models})
    net, wide, zeros = torch.nn.Linear(3, 2), torch.nn.Linear(500, 2), torch.zeros(1, 3)
    with warnings.catch_warnings(action="ignore"):
        torch.jit.script(net).save(server.home / "scripted.pt")
        torch.jit.script(wide).save(server.home / "wide.pt")
        torch.export.save(torch.export.export(net, (zeros,)), server.home / "exported.pt2")
        torch.onnx.export(net, (zeros,), server.home / "converted.onnx", dynamo=False)
        torch.save(net.state_dict(), server.home / "state.pth")
    with server:
        for name in ("scripted", "exported", "converted", "state"):
            assert json.loads(server.run_printed_curl(name)) == [pytest.approx(net.bias.tolist())]
        assert json.loads(server.run_printed_curl("wide")) == [pytest.approx(wide.bias.tolist())]
        assert json.loads(server.run_printed_curl("digits"))["digit"] == 7


def test_serve_exits_with_the_cause_when_no_target_can_be_served(tmp_path):
    write(tmp_path, {"broken.py": "raise ValueError('no luck')"})
    done = relight("serve", "broken.py", "--port", free_port(), cwd=tmp_path)
    assert done.returncode == 1
    assert "ValueError: no luck" in done.stdout


@pytest.mark.parametrize(
    ("args", "files", "message"),
    [
        (["typo.mar"], {}, "typo.mar does not exist"),
        (["org/name"], {}, "a hub model is hf:org/name"),
        (["--batch-size", "4"], {}, "--batch-size is for a model on the command line"),
        (["h.py"], {"h.py": SHOUT, "config.toml": "learning_rate = 1"}, "pass --config /dev/null"),
    ],
)
def test_a_mistake_is_named_before_anything_starts(tmp_path, args, files, message):
    write(tmp_path, files)
    done = relight("serve", *args, "--port", free_port(), cwd=tmp_path)
    assert done.returncode != 0
    assert message in done.stderr
    assert "Traceback" not in done.stderr


def test_a_terminal_shows_a_load_in_progress_and_ctrl_c_ends_it_cleanly(tmp_path):
    gate = tmp_path / "gate"
    waits = (
        f"import os, time\nwhile not os.path.exists({str(gate)!r}): time.sleep(0.02)\npredict = lambda b: b"
    )
    write(tmp_path, {"slow.py": waits})
    ours, theirs = pty.openpty()
    env = {"TERM": "xterm", "XDG_STATE_HOME": str(tmp_path)}
    command = [RELIGHT, "serve", "slow.py", "--port", str(free_port())]
    process = subprocess.Popen(command, cwd=tmp_path, env=env, stdin=theirs, stdout=theirs, stderr=theirs)
    os.close(theirs)

    def read_until(text):
        seen = b""
        while text not in seen:
            chunk = os.read(ours, 65536)
            assert chunk, seen
            seen += chunk

    try:
        read_until(b"Loading slow")
        gate.touch()
        read_until(b"Ctrl+C stops the server")
        process.send_signal(signal.SIGINT)
        read_until(b"Finished server process")
        assert process.wait(60) == 0
    finally:
        process.kill()
        os.close(ours)
