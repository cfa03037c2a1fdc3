"""Who may import whom."""

import ast
import functools
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]

# Each part of a package imports only from itself and the parts that follow it.
LAYERS = {
    "app": """cli files ray_serve main api hosting processes http server deployment jobs workflows
        service registry failures sources archives tracing metrics supervision logfiles config""",
    "workers": """manager scaling pools scheduling runners policies placement handling hub compat
        formats wire outcome description job failures libraries messages spec errors clock host logs
        ports our_ts""",
}
MAX_MODULES = 16  # In one folder. The `ts` package has TorchServe's layout, and is left out.


@functools.cache
def imports_of(file):
    names = []
    for node in ast.walk(ast.parse(file.read_bytes())):
        if isinstance(node, ast.Import):
            names += (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            names += (f"{node.module}.{alias.name}" for alias in node.names)
    return names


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


@pytest.mark.parametrize("package", LAYERS)
def test_each_part_of_a_package_imports_only_from_those_below_it(package):
    order = [*LAYERS[package].split(), "__version__"]
    upwards = []
    for file in (ROOT / package).rglob("*.py"):
        part = file.relative_to(ROOT / package).parts[0].removesuffix(".py")
        if part not in ("__init__", "example"):
            used = {name.split(".")[1] for name in imports_of(file) if name.startswith(f"{package}.")}
            upwards += [(file, other) for other in used if order.index(other) < order.index(part)]
    assert upwards == []


def test_no_folder_holds_more_modules_than_a_reader_can_take_in():
    files = [file for package in LAYERS for file in (ROOT / package).rglob("[!_]*.py")]
    counts = Counter(file.parent for file in files if "compat" not in file.parts)
    assert counts and [folder for folder, count in counts.items() if count > MAX_MODULES] == []


def test_importing_the_app_starts_nothing_and_imports_no_heavy_library(tmp_path):
    heavy = {"torch", "numpy", "PIL", "httpx", "grpc", "opentelemetry", "transformers"}
    code = f"import sys, threading, app.main; print(threading.active_count(), *{heavy} & set(sys.modules))"
    environment = {"PYTHONPATH": ROOT, "HOME": tmp_path, "TMPDIR": tmp_path}
    output = subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, env=environment, text=True)
    assert output.split() == ["1"]
    assert list(tmp_path.iterdir()) == []
