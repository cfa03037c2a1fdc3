"""Installs into clean venvs outside the checkout.

All is installed for real but torch's gigabytes: the venvs link to this one's CUDA libraries, and to its
torch where the Python is the same.
"""

import os
import shutil
import sys
import sysconfig
from importlib import metadata
from pathlib import Path

import httpx
import pytest
from packaging.requirements import Requirement

from tests.ship.test_platforms import PYTHONS
from tests.ship.tools import DIGIT, run, running, site_packages, uv
from tests.support.server import ROOT, free_port, wait_for, write_mar

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

WHICH_TS = "import ts\ndef handle(data, context):\n    return [ts.__file__]"


class Install:
    def __init__(self, folder, python, source):
        self.venv, self.home = folder / "venv", folder / "home"
        self.home.mkdir()
        self.env = {"PATH": f"{self.venv}/bin:{os.defpath}", "HOME": self.home, "TMPDIR": folder}
        uv("venv", "--no-project", "--python", find_python(python), self.venv)
        needs = [Requirement(line) for line in metadata.requires("torch")]
        needs = [need for need in needs if not need.marker or need.marker.evaluate({"extra": ""})]
        light = [str(need) for need in needs if not need.name.startswith(("nvidia", "cuda", "triton"))]
        (folder / "excluded").write_text("torch")
        self.pip("install", "--excludes", folder / "excluded", source, *light)
        borrowed = ["nvidia"]
        if python == sysconfig.get_python_version():
            borrowed += ["torch", "torchgen"]
        else:
            self.pip("install", "--no-deps", f"torch=={metadata.version('torch').partition('+')[0]}")
        for name in borrowed:
            (site_packages(self.venv) / name).symlink_to(Path(sysconfig.get_path("purelib"), name))

    def pip(self, verb, *args):
        uv("pip", verb, "--python", self.venv, *args)

    def run(self, *command):
        return run(*command, cwd=self.home, env=self.env)

    def ask(self, command, port, model, body=b"?"):
        with running(*command, cwd=self.home, env=self.env) as server:

            def ready():
                assert server.poll() is None, "the server has exited"
                try:
                    response = client.get("/readyz")
                except httpx.TransportError:
                    return False
                assert "could not be opened" not in response.text
                assert "load failed" not in response.text
                return response.is_success

            with httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=120, trust_env=False) as client:
                wait_for(ready, "the server")
                return client.post(f"/predictions/{model}", content=body).raise_for_status()

    def ask_as_torchserve(self, *command):
        port, other = free_port(), free_port()
        write_mar(self.home / "which.mar", WHICH_TS)
        (self.home / "config.properties").write_text(
            f"inference_address=http://127.0.0.1:{port}\n"
            f"management_address=http://127.0.0.1:{other}\nmetrics_address=http://127.0.0.1:{other}\n"
        )
        flags = ["--start", "--foreground", "--ncs", "--dt", "--model-store", ".", "--models", "which.mar"]
        return Path(self.ask([*command, *flags], port, "which").text)


def find_python(version):
    if version == sysconfig.get_python_version():
        return sys.executable
    # pyenv's shims refuse to run a version that is installed but not selected.
    pyenv = Path(os.environ.get("PYENV_ROOT") or Path.home() / ".pyenv")
    found = max(pyenv.glob(f"versions/{version}.*/bin/python"), default=shutil.which(f"python{version}"))
    assert found, f"this test needs Python {version}"
    return found


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """Built from the source distribution, so that a file missing from either is missed."""
    folder = tmp_path_factory.mktemp("dist")
    uv("build", "--out-dir", folder, ROOT)
    return next(folder.glob("*.whl"))


@pytest.fixture(scope="module", params=["git", "wheel"])
def install(request, tmp_path_factory):
    """The last commit on the oldest Python, and a wheel on the newest."""
    folder = tmp_path_factory.mktemp(request.param)
    if request.param == "git":
        yield Install(folder, PYTHONS[0], f"relight @ git+{ROOT.as_uri()}")
    else:
        yield Install(folder, PYTHONS[-1], request.getfixturevalue("wheel"))
    shutil.rmtree(folder)


def test_uvicorn_serves_the_bundled_model(install):
    port = free_port()
    answer = install.ask(["uvicorn", "app.main:app", "--port", str(port)], port, "digits", DIGIT.read_bytes())
    assert answer.json()["digit"] == 7


def test_both_commands_work_beside_the_users_own_app_and_workers(install, request):
    for name in ("app.py", "workers.py"):
        (install.home / name).write_text("raise SystemExit('this is the user\\'s own module')")
        request.addfinalizer((install.home / name).unlink)
    (install.home / "which.py").write_text(WHICH_TS)
    ours = site_packages(install.venv) / "workers/compat/ts/__init__.py"
    port = free_port()
    serve = ["relight", "serve", "which.py", "--isolation", "process", "--port", str(port)]
    assert Path(install.ask(serve, port, "which").text) == ours
    assert install.ask_as_torchserve("torchserve") == ours


def test_a_handlers_own_tests_can_import_ts_without_a_server(install):
    script = "import sys, ts.context, ts.torch_handler.base_handler; print('workers' in sys.modules)"
    assert install.run("python", "-c", script) == "False\n"


def test_a_real_torchserve_keeps_its_files_and_the_server_keeps_our_ts(install):
    site = site_packages(install.venv)
    install.pip("install", "torchserve==0.12.0")
    ours, theirs = (
        set(next(metadata.distributions(name=name, path=[str(site)])).files)
        for name in ("relight", "torchserve")
    )
    assert [file.name for file in ours & theirs] == ["torchserve"]  # The script: the later install has it.
    assert install.run("python", "-c", "import ts; print(ts.__file__)") == f"{site}/ts/__init__.py\n"
    in_server = install.ask_as_torchserve("python", "-P", "-m", "app.cli.torchserve")
    assert in_server == site / "workers/compat/ts/__init__.py"
