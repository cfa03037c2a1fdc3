"""Who may import whom."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


def imports_of(file):
    for node in ast.walk(ast.parse(file.read_bytes())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            yield node.module


@pytest.mark.parametrize(
    ("folder", "forbidden"),
    [
        ("workers", {"app", "starlette", "uvicorn"}),
        ("workers/compat", {"workers"}),
        ("app/registry", {"starlette", "uvicorn"}),
    ],
)
def test_a_layer_never_imports_the_ones_above_it(folder, forbidden):
    found = [(file, name) for file in (ROOT / folder).rglob("*.py") for name in imports_of(file)]
    assert found
    assert [(file, name) for file, name in found if name.partition(".")[0] in forbidden] == []


def test_importing_the_app_starts_nothing_and_does_not_import_torch(tmp_path):
    code = "import sys, threading, app.main; print(threading.active_count(), 'torch' in sys.modules)"
    environment = {"PYTHONPATH": ROOT, "HOME": tmp_path, "TMPDIR": tmp_path}
    output = subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, env=environment, text=True)
    assert output.split() == ["1", "False"]
    assert list(tmp_path.iterdir()) == []
