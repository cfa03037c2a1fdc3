"""Running the programs that check what we ship. A missing one fails the test: see .ci/install-tools."""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

from tests.support.server import ROOT

DIGIT = ROOT / "examples/digit.png"


def tool(name):
    found = shutil.which(name, path=Path(sys.executable).parent) or shutil.which(name)
    assert found, f"these tests need {name}"
    return found


def run(*command, **options):
    result = subprocess.run(command, capture_output=True, text=True, stdin=subprocess.DEVNULL, **options)
    assert result.returncode == 0, f"{command}\n{result.stdout}{result.stderr}"
    return result.stdout


def uv(*args, **options):
    return run(tool("uv"), "--quiet", "--no-python-downloads", *args, **options)


def site_packages(venv):
    return next(venv.glob("lib/python*/site-packages"))


@contextlib.contextmanager
def running(*command, **options):
    """Its output goes to pytest, and nothing in its process group outlives the block."""
    with subprocess.Popen(command, stdin=subprocess.DEVNULL, start_new_session=True, **options) as process:
        try:
            yield process
        finally:
            process.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(60)
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)
