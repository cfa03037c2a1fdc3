"""Call a running server's management API. It goes through no proxy and follows no redirect."""

import contextlib
import json
import ssl
from typing import Any
from urllib.parse import quote

import httpx

from app.cli.output.terminal import fail
from app.config.address import Address
from app.config.files import read_text
from app.config.settings import Settings, SettingsError
from app.service.access import management_key_file

TIMEOUT_S = 30
PROBE_TIMEOUT_S = 3
MAX_REPLY_BYTES = 64 * 2**20


class ManagementClient:
    """Exits with a message when a call fails."""

    def __init__(self, settings: Settings, url: str | None, key: str | None, address_as: str) -> None:
        self._address_as = address_as
        own = Address.parse(settings.management_address or settings.inference_address)
        try:
            self._address = address_in(url) if url else own
        except ValueError as error:
            fail(f"{url}: {error}", 2)
        # A key that we only found is not sent to just any address.
        key = (key or (_own_key(settings) if self._address == own else "")).strip()
        if not (key.isascii() and key.isprintable()):
            fail("A key is one line of ASCII", 2)
        self._base = "http://localhost" if self._address.path else self._address
        trust = trust_for(self._address, settings)
        transport = httpx.HTTPTransport(verify=trust, uds=self._address.path or None)
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        self._http = httpx.Client(transport=transport, headers=headers, timeout=TIMEOUT_S)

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
                found = {"models": described, "startupErrors": page.get("startupErrors", {})}
                return found | ({"warnings": page["warnings"]} if "warnings" in page else {})
            pages.add(token)

    def answers(self, path: str) -> bool:
        """Whether a server is there, and grants this GET."""
        try:
            with self._http.stream("GET", f"{self._base}{path}", timeout=PROBE_TIMEOUT_S) as response:
                return response.status_code == 200 and "json" in response.headers.get("content-type", "")
        except (ValueError, httpx.HTTPError, httpx.InvalidURL):
            return False

    def _get(self, path: str) -> Any:
        return self.call("GET", path, may_be_missing=True)

    def call(self, method: str, path: str, asked: Any = None, *, may_be_missing: bool = False) -> Any:
        """None for what may be missing and is, such as a model that was unregistered just now."""
        # A change may download and load a model, for which the server has limits of its own.
        timeout = httpx.Timeout(TIMEOUT_S, read=TIMEOUT_S if method == "GET" else None)
        try:
            with self._http.stream(method, f"{self._base}{path}", json=asked, timeout=timeout) as response:
                body = next(response.iter_bytes(chunk_size=MAX_REPLY_BYTES), b"")
        except (ValueError, httpx.HTTPError, httpx.InvalidURL) as error:
            fail(f"No server answers at {self._address} ({error}). Give its address: {self._address_as}")
        if (status := response.status_code) == 404 and may_be_missing:
            return None
        try:
            document = json.loads(body)
        except (ValueError, RecursionError):
            fail(f"{self._address} answered {status}, and not with JSON: is it a relight server?")
        if status not in (200, 202):
            error_fields = document if isinstance(document, dict) else {}
            remedy = "; pass it with --key" if error_fields.get("type") == "InvalidKeyException" else ""
            fail(f"{self._address} answered {status}: {error_fields.get('message', '')}{remedy}")
        return document


def address_in(url: str) -> Address:
    """A bare number is a port on this machine. Raises ValueError."""
    return Address.parse(f"127.0.0.1:{url}" if url.isdecimal() else url)


def trust_for(address: Address, settings: Settings) -> ssl.SSLContext:
    """The system's authorities, and the server's own certificate."""
    trust = ssl.create_default_context()
    if settings.certificate_file and address.scheme == "https":
        with contextlib.suppress(OSError):  # The handshake then says that the server is not trusted.
            trust.load_verify_locations(settings.certificate_file)
    return trust


def _own_key(settings: Settings) -> str:
    """The key of the server that these settings describe."""
    if settings.management_key and not settings.management_key_file:
        return settings.management_key.get_secret_value()
    with contextlib.suppress(SettingsError):
        return read_text(settings.management_key_file or management_key_file(settings))
    return settings.inference_key.get_secret_value() if settings.inference_key else ""
