"""`ts.launcher`, as TorchServe's own test scripts use it."""

import contextlib
import os
import subprocess
import sys

from tests.conformance.harness import TIMEOUT, Server, write_mar

HELLO = "def handle(data, context):\n    print('handling', flush=True)\n    return ['hello']"
SCRIPT = """
import sys, httpx
from ts import launcher

store, config, url = sys.argv[1:]
try:
    lines = launcher.start(store, config, no_config_snapshots=True, disable_token=True, models="m.mar")
    assert httpx.post(f"{url}/predictions/m", trust_env=False).text == "hello"
    assert any("handling" in line for line in iter(lines.get, None))
finally:
    launcher.stop()
list(iter(lines.get, None))
"""


def test_start_returns_once_the_server_listens_and_its_queue_ends_with_the_server():
    with contextlib.closing(Server()) as server:
        write_mar(server.store / "m.mar", {"handler.py": HELLO})
        server.config_file.write_text("".join(f"{key}={value}\n" for key, value in server.properties.items()))
        done = subprocess.run(
            [sys.executable, "-c", SCRIPT, server.store, server.config_file, server.url("inference")],
            cwd=server.home,
            env=os.environ | {"TMPDIR": server.tmp, "TEMP": server.tmp, "XDG_STATE_HOME": server.root},
            capture_output=True,
            text=True,
            timeout=TIMEOUT,
        )
    assert done.returncode == 0, done.stdout + done.stderr
    assert "Model server started" in done.stdout and "TorchServe has stopped" in done.stdout
