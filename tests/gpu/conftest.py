"""`make test-gpu`: each check runs on this machine's GPU, and is a row of a table for a bug report.

With no GPU the same checks are rehearsed on the CPU. No model is downloaded.
"""

import platform
import subprocess
from importlib import metadata

import pytest
import torch

from tests.gpu.support import DEVICE
from tests.support.server import ROOT, Server

COLUMNS = ["Check", "Result", "Error", "Allowed", "Seconds", "Notes"]
MAX_NOTE_CHARS = 300
_rows = {}  # By test, in the order in which they run.


@pytest.fixture(scope="package")
def server():
    with Server({"device": DEVICE}) as running:
        yield running


@pytest.fixture
def row(request):
    """The cells that a check fills in itself: Error, Allowed and Notes."""
    return _rows.setdefault(request.node.nodeid, {})


def pytest_collection_finish(session):
    for item in session.items:
        if item.nodeid.startswith("tests/gpu/"):
            name = item.name.removeprefix("test_").replace("_", " ").replace("[", " (").replace("]", ")")
            _rows[item.nodeid] = {"Check": name, "Result": "not run", "Seconds": 0}


def pytest_runtest_logreport(report):
    if "Check" not in (cells := _rows.get(report.nodeid, {})):
        return
    cells["Seconds"] += report.duration
    if report.failed:
        crash = getattr(report.longrepr, "reprcrash", None)
        cells |= {"Result": "FAILED", "Notes": crash.message if crash else str(report.longrepr)}
    elif report.skipped:
        cells |= {"Result": "skipped", "Notes": report.longrepr[2].removeprefix("Skipped: ")}
    elif report.when == "call":
        cells["Result"] = "ok"


def pytest_terminal_summary(terminalreporter):
    if rows := [cells for cells in _rows.values() if cells.get("Seconds")] and list(_rows.values()):
        table = [
            COLUMNS,
            ["---"] * len(COLUMNS),
            *([_cell(row.get(name)) for name in COLUMNS] for row in rows),
        ]
        terminalreporter.section("Paste this into a bug report")
        terminalreporter.line("\n".join([*_machine(), "", *(f"| {' | '.join(line)} |" for line in table)]))


def _cell(value):
    text = f"{value:.2g}" if isinstance(value, float) and value < 10 else value
    text = round(text) if isinstance(text, float) else text
    return " ".join(str("" if text is None else text).replace("|", "/").split())[:MAX_NOTE_CHARS]


def _machine():
    if DEVICE == "cuda":
        names = [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())]
        driver = _output("nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader")
        yield f"- Device: {', '.join(names)}; CUDA {torch.version.cuda}, driver {driver}"
    elif DEVICE == "mps":
        yield f"- Device: MPS on {_output('sysctl', '-n', 'machdep.cpu.brand_string')}"
    else:
        yield "- Device: the CPU, with a stand-in for CUDA's graphs. This rehearsal says nothing about a GPU"
    yield f"- System: {platform.platform()}, Python {platform.python_version()}"
    versions = [
        f"{name} {metadata.version(name)}" for name in ("torch", "torchvision", "transformers", "relight")
    ]
    yield f"- Versions: {', '.join(versions)} at {_output('git', 'describe', '--always', '--dirty')}"


def _output(*command):
    try:
        return subprocess.check_output(command, cwd=ROOT, text=True, timeout=10).splitlines()[0]
    except (OSError, subprocess.SubprocessError, IndexError):
        return "unknown"
