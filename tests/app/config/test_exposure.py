import sys

import pytest

from app.config.listen import exposure_warnings
from app.config.settings import Settings

ANYWHERE = "http://0.0.0.0:8081"


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"management_address": ANYWHERE}, "management_address http://0.0.0.0:8081"),
        ({"management_address": "https://[::]:1"}, "management_address https://[::]:1"),
        ({"management_address": "http://models.example:1"}, "models.example"),
        ({"management_address": ANYWHERE, "enable_model_api": False}, "stop every model"),
        ({"grpc_management_address": "192.0.2.1:7071"}, "grpc_management_address 192.0.2.1:7071"),
        ({"inference_address": ANYWHERE}, "the inference address http://0.0.0.0:8081"),
        ({"management_address": ANYWHERE, "authorization": "keys"}, None),
        ({"management_address": ANYWHERE, "authorization": "tokens"}, None),
        ({"inference_address": ANYWHERE, "management_address": "unix:/run/a.sock"}, None),
        ({"management_address": "http://localhost:1", "grpc_management_address": "[::1]:2"}, None),
    ],
)
def test_management_that_the_network_can_use_without_a_key_is_warned_of(settings, named):
    warnings = exposure_warnings(Settings(**{"authorization": "off"} | settings))
    assert [named in warning for warning in warnings] == ([True] if named else [])


@pytest.mark.parametrize(
    ("argv", "variable", "exposed"),
    [
        (["/venv/bin/uvicorn", "app.main:app", "--host", "0.0.0.0"], None, True),
        (["/venv/uvicorn/__main__.py", "--host=::", "app.main:app"], None, True),
        (["uvicorn", "app.main:app"], "0.0.0.0", True),
        (["uvicorn", "app.main:app", "--uds", "a.sock"], "0.0.0.0", False),
        (["uvicorn", "app.main:app"], None, False),
    ],
)
def test_the_address_that_uvicorn_binds_counts(monkeypatch, argv, variable, exposed):
    monkeypatch.setattr(sys, "argv", argv)
    monkeypatch.setenv("UVICORN_HOST", variable or "127.0.0.1")
    assert bool(exposure_warnings(Settings(authorization="off"))) == exposed
