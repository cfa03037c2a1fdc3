"""The installed `relight` command, run as a user runs it."""

import os
import re
import subprocess
import sys
import textwrap
from pathlib import Path

from tests.support.server import TIMEOUT_S, Server

RELIGHT = str(Path(sys.executable).with_name("relight"))

SHOUT = """
    def predict(batch):
        return [text.upper() for text in batch]
"""


def relight(*args, cwd, env=None, timeout=TIMEOUT_S):
    inherited = {key: value for key, value in os.environ.items() if not key.startswith(("RELIGHT_", "TS_"))}
    ours = {"XDG_STATE_HOME": str(Path(cwd, ".state")), "RELIGHT_ENGINE_CACHE_SIZE": "0"}
    env = inherited | ours | (env or {})
    command = [RELIGHT, *map(str, args)]
    return subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True, timeout=timeout)


def write(folder, files):
    for name, text in files.items():
        path = Path(folder, name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text))


def sections(output):
    """What was printed under each model's heading, by the model's name."""
    return {block.split()[0]: block for block in output.split("\n\n") if block.strip()}


class Serve(Server):
    """`relight serve ARGS`, in a folder that holds `files`. Entering waits for its announcement."""

    def __init__(self, *args, files=None, settings=None, env=None):
        super().__init__({"model_store": None, **(settings or {})}, env=env)
        self.command = [RELIGHT, "serve", *args, "--port", str(self.port)]
        write(self.home, files or {})

    def start(self):
        super().start()
        self.wait_log("Ctrl+C stops the server")

    def run_printed_curl(self, model):
        (line,) = re.findall(rf"^  try +(.*/predictions/{re.escape(model)} .*)$", self.log, re.MULTILINE)
        env = {"PATH": os.environ["PATH"]}  # With no proxy.
        done = subprocess.run(["sh", "-c", line], env=env, capture_output=True, text=True, timeout=TIMEOUT_S)
        assert done.returncode == 0, done.stderr
        return done.stdout
