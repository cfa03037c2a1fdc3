"""Fetch an archive over HTTP, within limits of size and time."""

import base64
import http.client
import string
import threading
import urllib.error
import urllib.request
from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO
from urllib.parse import quote, unquote, urljoin, urlsplit

from app.archives.unpack import CHUNK_BYTES, Checkpoint
from app.registry.errors import DownloadFailed
from app.sources.abandonable import run_abandonable
from app.sources.urls import check_form, public_url, without_login
from workers import __version__

MAX_REDIRECTS = 10
MAX_SILENCE_S = 60


class _Failed(Exception):
    """Completes the sentence "Cannot download URL: "."""


def download(
    url: str,
    path: Path,
    *,
    may_fetch: Callable[[str], bool],
    max_bytes: int,
    timeout_s: float,
    checkpoint: Checkpoint,
) -> None:
    """Write `url` to `path`, or raise DownloadFailed. `may_fetch` is asked about every redirect."""
    target = path.open("xb")

    def fetch(abandoned: threading.Event) -> None:
        with target, _open(url, may_fetch, abandoned) as response:
            _copy(response, target, max_bytes, abandoned)

    too_slow = _Failed(f"it took more than {timeout_s:g} s (download_timeout)")
    try:
        run_abandonable(fetch, timeout_s=timeout_s, too_slow=too_slow, checkpoint=checkpoint)
    except (_Failed, OSError, ValueError, http.client.HTTPException) as error:
        raise DownloadFailed(f"Cannot download {public_url(url)}: {_cause(error)}") from None


def _open(url: str, may_fetch: Callable[[str], bool], abandoned: threading.Event) -> http.client.HTTPResponse:
    opener = urllib.request.OpenerDirector()  # Without the handlers that follow redirects or open files.
    for handler in urllib.request.ProxyHandler(), urllib.request.HTTPHandler(), urllib.request.HTTPSHandler():
        opener.add_handler(handler)
    for _ in range(MAX_REDIRECTS + 1):
        response: http.client.HTTPResponse = opener.open(_request(url), timeout=MAX_SILENCE_S)
        if response.status == 200:
            return response
        response.close()
        location = response.headers.get("location")
        if response.status not in (301, 302, 303, 307, 308) or not location or abandoned.is_set():
            raise _Failed(
                f"the server answered {response.status} {http.client.responses.get(response.status)}"
            )
        url = urljoin(url, quote(location, safe=string.punctuation, encoding="latin-1"))
        check_form(url)
        if urlsplit(url).scheme not in ("http", "https"):
            raise _Failed(f"it redirects to a {urlsplit(url).scheme}: address")
        if not may_fetch(url):
            raise _Failed(f"it redirects to {public_url(url)}, which allowed_urls does not list")
    raise _Failed(f"it redirects more than {MAX_REDIRECTS} times")


def _request(url: str) -> urllib.request.Request:
    parts = urlsplit(url)
    headers = {"User-Agent": f"relight/{__version__}"}
    if parts.username is not None:
        login = unquote(f"{parts.username}:{parts.password or ''}")
        headers["Authorization"] = f"Basic {base64.b64encode(login.encode()).decode()}"
    # Only blanks and non-ASCII text are escaped: a signature covers the query exactly as it was written.
    return urllib.request.Request(quote(without_login(url), safe=string.punctuation), headers=headers)


def _copy(
    response: http.client.HTTPResponse, target: BinaryIO, max_bytes: int, abandoned: threading.Event
) -> None:
    promised, size = response.length or 0, 0
    while max(promised, size) <= max_bytes:
        chunk = response.read1(CHUNK_BYTES)
        if not chunk or abandoned.is_set():
            if size < promised:
                raise _Failed(f"the connection closed after {size} of {promised} bytes")
            return
        size += target.write(chunk)
    raise _Failed(f"it is larger than {max_bytes} bytes (max_archive_size)")


def _cause(error: Exception) -> str:
    if isinstance(error, urllib.error.URLError):
        return str(error.reason)
    # The messages of other errors may quote the URL, query and all.
    return str(error) if isinstance(error, _Failed | OSError) else type(error).__name__
