"""The code in the manual's teaching pages, run as a reader would run it.

A block whose first line is `# NAME` is saved under that name. In a console block each `$` line is run, and
must print the lines that follow it, in which `...` stands for anything.
"""

import contextlib
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import httpx

from tests.support.server import ROOT, TIMEOUT_S, free_port, wait_for

BLOCK = re.compile(r"^```(\w+)\n(.*?)^```", re.MULTILINE | re.DOTALL)
FILE_NAME = re.compile(r"# ([\w/-]+\.\w+)\n")
SERVES = re.compile(r"relight serve |uvicorn ")


def shows(output, expected):
    lines = [".*?".join(map(re.escape, line.strip().split("..."))) for line in expected.splitlines()]
    return re.search(".*?".join(lines), output, re.DOTALL) is not None


class Terminal(contextlib.ExitStack):
    """A server's command runs in the background, on a port of our choosing, until the next one starts."""

    def __init__(self, folder):
        super().__init__()
        self.folder, self.port = folder, free_port()
        self._environment = {
            "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
            "HOME": str(folder / ".home"),
        }

    def run(self, command, expected):
        command, expected = (text.replace("8000", str(self.port)) for text in (command, expected))
        if SERVES.search(command):
            return self._serve(command if "--port" in command else f"{command} --port {self.port}", expected)
        done = subprocess.run(
            ["sh", "-ec", command],
            cwd=self.folder,
            env=self._environment,
            capture_output=True,
            text=True,
            timeout=TIMEOUT_S,
        )
        assert done.returncode == 0, f"{command}\n{done.stdout}{done.stderr}"
        assert shows(done.stdout, expected), f"{command}\n{done.stdout}"
        return None

    def _serve(self, command, expected):
        self.close()
        log = self.folder / ".log"
        with log.open("w") as output:
            process = subprocess.Popen(
                ["sh", "-c", f"exec env {command}"],
                cwd=self.folder,
                env=self._environment,
                stdout=output,
                stderr=output,
            )
        self.callback(process.wait, TIMEOUT_S)
        self.callback(process.send_signal, signal.SIGINT)
        self.callback(lambda: print(log.read_text()))

        def is_ready():
            assert process.poll() is None, command
            with contextlib.suppress(httpx.TransportError):
                return httpx.get(f"http://127.0.0.1:{self.port}/readyz", trust_env=False).is_success

        wait_for(lambda: is_ready() and shows(log.read_text(), expected), command)


def follow(page, terminal):
    """Save the page's files in the terminal's folder, and run its commands."""
    blocks = BLOCK.findall((ROOT / page).read_text())
    for language, text in blocks:
        if language in ("python", "yaml"):
            named = FILE_NAME.match(text)
            assert named, f"a block with no file name would not be run:\n{text}"
            (terminal.folder / named[1]).parent.mkdir(exist_ok=True)
            (terminal.folder / named[1]).write_text(text)
    sessions = "".join(text for language, text in blocks if language == "console")
    steps = re.findall(r"^\$ (.*)\n((?:(?!\$ ).*\n)*)", sessions, re.MULTILINE)
    assert steps
    for command, expected in steps:
        terminal.run(command, expected)
