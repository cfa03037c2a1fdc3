"""Listeners and keys under plain uvicorn."""

import socket

import httpx
import pytest

from app.config.address import Address
from app.config.settings import SettingsError
from app.hosting.sockets import bind
from tests.support.server import Server, free_port


def test_a_surface_with_an_address_of_its_own_answers_only_there():
    management, metrics = (f"http://127.0.0.1:{free_port()}" for _ in range(2))
    settings = {"management_address": management, "metrics_address": metrics, "management_key": None}
    with Server(settings) as server, httpx.Client(trust_env=False) as client:
        for base, own in (server.url, "/ping"), (management, "/models"), (metrics, "/metrics"):
            answers = {
                path for path in ("/ping", "/models", "/metrics") if client.get(base + path).is_success
            }
            assert answers == {own}

        key = (server.state / "management.key").read_text()
        assert client.delete(f"{management}/models/m").status_code == 401
        assert (
            client.delete(f"{management}/models/m", headers={"Authorization": f"Bearer {key}"}).status_code
            == 404
        )
        assert key not in server.log and server.log.count("Started server process") == 1


def test_a_taken_port_stops_start_up_with_its_address():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        address = f"http://127.0.0.1:{taken.getsockname()[1]}"
        with (
            pytest.raises(RuntimeError, match=f"Cannot listen on {address}"),
            Server({"metrics_address": address}),
        ):
            pass


def test_binding_a_unix_socket_removes_neither_a_live_one_nor_a_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # An absolute path here could be too long for a socket.
    (tmp_path / "file").write_text("precious")
    with bind(Address.parse("unix:live")):
        for name in "live", "file":
            with pytest.raises(SettingsError, match="in use"), bind(Address.parse(f"unix:{name}")):
                pass
        assert (tmp_path / "live").is_socket()
    assert [path.name for path in tmp_path.iterdir()] == ["file"]
