"""Tells a client's address that its job has ended. The signature follows https://www.standardwebhooks.com."""

import asyncio
import base64
import binascii
import contextlib
import hmac
import logging
import re
import time
from typing import TYPE_CHECKING
from urllib.parse import unquote

import anyio
import anyio.to_thread

from app.config.files import read_secret
from app.config.settings import Settings, SettingsError
from app.jobs.database import Database
from app.jobs.job import StoredJob
from workers import __version__
from workers.errors import BadRequest, ServingError
from workers.formats import codec

if TYPE_CHECKING:
    import httpx

log = logging.getLogger("relight.jobs")

HEADER = "X-Webhook-URL"
DELAYS_S = (1, 2, 5, 15, 60, 300, 1800, 7200, 21_600)  # Before each attempt after the first.
TIMEOUT_S = 15
MAX_AT_ONCE = 32
MAX_URL_CHARS = 2000
MIN_KEY_BYTES = 16
_POLL_S = 0.5
_PORTS = {"http": 80, "https": 443}


class Webhooks:
    def __init__(self, settings: Settings, database: Database) -> None:
        """Raises SettingsError."""
        self._database = database
        self._allowed = []
        for text in settings.webhook_urls:
            if (url := _parsed(text)) is None or url.query or "*" in text:
                raise SettingsError(
                    "webhook_urls: expected addresses such as https://hooks.example.com/relight, "
                    "with no login, query or wildcard"
                )
            self._allowed.append(url)
        self._key = _signing_key(settings) if self._allowed else b""
        self._sending = 0
        self._changed = asyncio.Event()

    def check(self, text: str) -> None:
        """Raises ServingError unless a webhook may go there."""
        if not self._allowed:
            raise BadRequest(
                f"This server sends no webhooks; {HEADER} needs the setting webhook_urls", status=403
            )
        if (url := _parsed(text)) is None:
            raise BadRequest(
                f"{HEADER} must be an http or https URL of at most {MAX_URL_CHARS} characters, "
                "with no login and no `..`"
            )
        if not any(_is_below(url, allowed) for allowed in self._allowed):
            raise BadRequest(f"The setting webhook_urls does not allow this {HEADER}", status=403)

    def wake(self) -> None:
        self._changed.set()

    async def run(self) -> None:
        if not self._allowed:
            return
        import httpx

        # Unlike a client, a transport follows no redirect, keeps no cookie and logs no URL.
        transport = await anyio.to_thread.run_sync(httpx.AsyncHTTPTransport)
        async with transport, anyio.create_task_group() as tasks:
            while True:
                self._changed.clear()
                with contextlib.suppress(ServingError):
                    for job in await self._database.run(
                        lambda store: store.take_due_webhooks(MAX_AT_ONCE - self._sending, 2 * TIMEOUT_S)
                    ):
                        self._sending += 1
                        tasks.start_soon(self._deliver, job, transport, name="webhook")
                with anyio.move_on_after(_POLL_S):
                    await self._changed.wait()

    async def _deliver(self, job: StoredJob, transport: "httpx.AsyncHTTPTransport") -> None:
        due = None
        try:
            self.check(job.webhook or "")  # The setting may have changed since.
            error = await self._send(job, transport)
            if error and job.webhook_attempts <= len(DELAYS_S):
                due = time.time() + DELAYS_S[job.webhook_attempts - 1]
        except ServingError as refusal:
            error = refusal.message
        if error and not due:
            tags = {"model": job.queue, "request": job.request_id}
            log.warning("Giving up on a job's webhook: %s", error, extra=tags)
        with contextlib.suppress(ServingError):  # Then it is sent again.
            await self._database.run(lambda store: store.note_webhook(job.id, error, due))
        self._sending -= 1
        self.wake()

    async def _send(self, job: StoredJob, transport: "httpx.AsyncHTTPTransport") -> str | None:
        """What went wrong, if anything."""
        import httpx

        body = codec.compact({name: value for name, value in job.document().items() if name != "webhook"})
        now = str(int(time.time()))
        signature = hmac.digest(self._key, f"{job.id}.{now}.".encode() + body, "sha256")
        headers = {
            "content-type": codec.JSON,
            "user-agent": f"relight/{__version__}",
            "webhook-id": job.id,
            "webhook-timestamp": now,
            "webhook-signature": f"v1,{base64.b64encode(signature).decode()}",
        }
        try:
            with anyio.fail_after(TIMEOUT_S):
                request = httpx.Request("POST", job.webhook or "", headers=headers, content=body)
                response = await transport.handle_async_request(request)
                await response.aclose()  # Its body is never read.
        except TimeoutError:
            return f"It did not answer within {TIMEOUT_S} s"
        except Exception as error:  # httpx lets some of TLS's errors through.
            return f"It could not be reached ({type(error).__name__})"
        return None if response.is_success else f"It answered {response.status_code}"


def _parsed(text: str) -> "httpx.URL | None":
    """It is read by the library that will call it, and refused if a receiver could read it another way."""
    import httpx

    if len(text) > MAX_URL_CHARS or not re.fullmatch(r"[!-\[\]-~]+", text):
        return None
    with contextlib.suppress(httpx.InvalidURL, ValueError):
        url = httpx.URL(text)
        climbs = re.search(r"(^|[/\\])\.\.([/\\;]|$)", unquote(url.path))
        if url.scheme in _PORTS and url.host and not url.userinfo and not climbs:
            return url
    return None


def _is_below(url: "httpx.URL", allowed: "httpx.URL") -> bool:
    origins = {(each.scheme, each.host, each.port or _PORTS[each.scheme]) for each in (url, allowed)}
    return len(origins) == 1 and f"{url.path}/".startswith(f"{allowed.path.rstrip('/')}/")


def _signing_key(settings: Settings) -> bytes:
    """The standard writes a key as `whsec_` and base64. Any other text is the key as it stands."""
    text = read_secret(settings, "webhook_key") or ""
    with contextlib.suppress(binascii.Error, ValueError):
        key = base64.b64decode(f"{text[6:]}==") if text.startswith("whsec_") else text.encode()
        if len(key) >= MIN_KEY_BYTES:
            return key
    raise SettingsError(
        f"webhook_urls needs a webhook_key of at least {MIN_KEY_BYTES} bytes to sign with. "
        'This makes one: echo "whsec_$(openssl rand -base64 32)"'
    )
