"""Apple silicon and Linux on Arm, as far as they can be checked from another machine."""

import os
import re
import tomllib

import pytest
import yaml

from tests.ship.tools import run, tool
from tests.support.server import ROOT

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
PYTHONS = re.findall(r"Python :: (3\.\d+)", "\n".join(PROJECT["classifiers"]))
# Whole words, for the calls. `mypy --platform darwin` finds those that the standard library marks.
LINUX_ONLY = re.compile(
    r"""["'](/proc|/sys|/dev/shm)\b|\blibc\.so|\b("""
    r"prctl|unshare|setns|sched_[gs]etaffinity|cpu_affinity|pidfd_\w+|memfd_create|eventfd|epoll|pipe2|splice"
    r"|[gs]etxattr|fdatasync|posix_fa\w+|pthread_getcpuclockid|prlimit|sigtimedwait|sigwaitinfo|SIGRTMIN"
    r"|O_TMPFILE|O_PATH|F_SETSIG|F_SETPIPE_SZ|SO_PEERCRED|TCP_CORK|TCP_QUICKACK|RUSAGE_THREAD|CLOCK_BOOTTIME)\b"
)


def test_calls_that_only_linux_has_stay_in_one_module():
    found = {
        str(file.relative_to(ROOT))
        for package in ("app", "workers")
        for file in (ROOT / package).rglob("*.py")
        if LINUX_ONLY.search(file.read_text())
    }
    assert found == {"workers/host.py"}


@pytest.mark.slow
@pytest.mark.parametrize("python", [PYTHONS[0], PYTHONS[-1]])
@pytest.mark.parametrize("platform", ["aarch64-apple-darwin", "aarch64-manylinux_2_28"])
def test_the_core_and_every_extra_install_on_arm_without_a_compiler(platform, python):
    extras = [f"--extra={extra}" for extra in PROJECT["optional-dependencies"] if extra != "dev"]
    target = ["--python-platform", platform, "--python-version", python, "--only-binary", ":all:"]
    env = os.environ | {"MACOSX_DEPLOYMENT_TARGET": "14.0"}
    pins = run(tool("uv"), "pip", "compile", ROOT / "pyproject.toml", *extras, *target, env=env)
    assert {"torch", "uvloop", "onnxruntime", "ray"} <= set(re.findall(r"^([\w-]+)==", pins, re.MULTILINE))


@pytest.mark.slow
def test_the_workflow_is_valid_and_tests_the_oldest_and_newest_python():
    file = ROOT / ".github/workflows/test.yml"
    run(tool("actionlint"), file)
    matrix = yaml.safe_load(file.read_text())["jobs"]["test"]["strategy"]["matrix"]
    assert matrix["python"] == [PYTHONS[0], PYTHONS[-1]]
