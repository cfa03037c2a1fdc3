"""The opt-outs are set before a library can load. tests/ship/test_no_network.py shows their effect."""

import json
import os
import subprocess
import sys

import pytest

from tests.support.server import Server

OFF = {
    "ORT_DISABLE_TELEMETRY": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "RAY_USAGE_STATS_ENABLED": "0",
    "PIP_DISABLE_PIP_VERSION_CHECK": "1",
}
READ = f"{{name: os.getenv(name) for name in {[*OFF]}}}"


@pytest.fixture
def unset(monkeypatch):
    for name in OFF:
        monkeypatch.delenv(name)


def test_the_tests_themselves_report_nothing():
    assert {name: os.getenv(name) for name in OFF} == OFF


@pytest.mark.parametrize("door", ["app.main", "app.cli.relight", "relight.testing", "ts"])
def test_every_way_in_sets_them(unset, door):
    code = f"import json, os, {door}; print(json.dumps({READ}))"
    assert json.loads(subprocess.check_output([sys.executable, "-c", code])) == OFF


def test_handlers_load_under_them_unless_the_user_has_chosen(unset):
    handler = f"import os\nseen = {READ}\ndef predict(n: int): return seen"
    with Server(env={"HF_HUB_DISABLE_TELEMETRY": "0", "ORT_DISABLE_TELEMETRY": ""}) as server:
        for isolation in "thread", "process":
            server.deploy(isolation, handler, config={"isolation": isolation})
            assert server.predict(isolation, json=1).json() == OFF | {"HF_HUB_DISABLE_TELEMETRY": "0"}


def test_hiding_variables_from_a_handler_does_not_switch_telemetry_on(unset):
    with Server({"blacklist_env_vars": "(HF|ORT)_.*"}) as server:
        server.deploy("m", f"import os\ndef predict(n: int): return {READ}")
        assert server.predict("m", json=1).json() == OFF
