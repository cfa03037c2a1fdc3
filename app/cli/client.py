"""Read a running server's management API. It goes through no proxy and follows no redirect."""

import contextlib
import http.client
import json
import socket
import ssl
from typing import Any
from urllib.parse import quote

from app.cli.output.terminal import fail
from app.config.address import Address
from app.config.files import read_text
from app.config.settings import Settings, SettingsError
from app.service.access import management_key_file

TIMEOUT_S = 30
MAX_REPLY_BYTES = 64 * 2**20


class Client:
    """Exits with a message when a call fails."""

    def __init__(self, settings: Settings, url: str | None, key: str | None) -> None:
        own = Address.parse(settings.management_address or settings.inference_address)
        try:
            self._address = Address.parse(f"127.0.0.1:{url}" if url.isdecimal() else url) if url else own
        except ValueError as error:
            fail(f"{url}: {error}", 2)
        # A key that we only found is not sent to just any address.
        self._key = (key or (_own_key(settings) if self._address == own else "")).strip()
        if not (self._key.isascii() and self._key.isprintable()):
            fail("A key is one line of ASCII", 2)
        self._certificate = settings.certificate_file

    def models(self) -> dict[str, Any]:
        described: list[Any] = []
        pages = {"0"}
        token = "0"
        while True:
            page = self._get(f"/models?next_page_token={quote(token)}")
            if not isinstance(page, dict) or "models" not in page:
                fail(f"{self._address} has no management API. Under torchserve, that is on port 8081")
            for entry in page["models"]:
                described += self._get(f"/models/{quote(entry['modelName'], safe='')}/all") or []
            if (token := page.get("nextPageToken", "0")) in pages:
                return {"models": described, "startupErrors": page.get("startupErrors", {})}
            pages.add(token)

    def _get(self, path: str) -> Any:
        """None for what is not there, such as a model that was unregistered just now."""
        headers = {"Authorization": f"Bearer {self._key}"} if self._key else {}
        try:
            with contextlib.closing(self._connect()) as connection:
                connection.request("GET", path, headers=headers)
                response = connection.getresponse()
                body = response.read(MAX_REPLY_BYTES)
        except (OSError, UnicodeError, http.client.HTTPException) as error:
            fail(f"No server answers at {self._address} ({error}). Give its address: relight models URL")
        if response.status == 404:
            return None
        try:
            document = json.loads(body)
        except (ValueError, RecursionError):
            fail(f"{self._address} answered {response.status}, and not with JSON: is it a relight server?")
        if response.status != 200:
            error_fields = document if isinstance(document, dict) else {}
            remedy = "; pass it with --key" if error_fields.get("type") == "InvalidKeyException" else ""
            fail(f"{self._address} answered {response.status}: {error_fields.get('message', '')}{remedy}")
        return document

    def _connect(self) -> http.client.HTTPConnection:
        address = self._address
        if address.scheme == "https":
            context = ssl.create_default_context()
            if self._certificate:
                context.load_verify_locations(self._certificate)
            return http.client.HTTPSConnection(address.host, address.port, timeout=TIMEOUT_S, context=context)
        if address.scheme == "http":
            return http.client.HTTPConnection(address.host, address.port, timeout=TIMEOUT_S)
        connection = http.client.HTTPConnection("localhost")
        connection.sock = socket.socket(socket.AF_UNIX)
        connection.sock.settimeout(TIMEOUT_S)
        connection.sock.connect(address.path)
        return connection


def _own_key(settings: Settings) -> str:
    """The key of the server that these settings describe."""
    if settings.management_key and not settings.management_key_file:
        return settings.management_key.get_secret_value()
    with contextlib.suppress(SettingsError):
        return read_text(settings.management_key_file or management_key_file(settings))
    return settings.inference_key.get_secret_value() if settings.inference_key else ""
