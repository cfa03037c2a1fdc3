"""Fetch an archive over HTTP, within limits of size and time."""

import ssl
import threading
from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO

import httpx

from app.archives.unpack import Checkpoint
from app.config.settings import Settings
from app.sources.progress import Transfer, run_abandonable, transferring
from app.sources.urls import DownloadFailed, check_form, is_remote, public_url, without_login
from workers import __version__

MAX_REDIRECTS = 10
MAX_SILENCE_S = 60
_HEADERS = {"User-Agent": f"relight/{__version__}", "Accept-Encoding": "identity"}


def download(
    url: str, path: Path, settings: Settings, may_fetch: Callable[[str], bool], checkpoint: Checkpoint
) -> None:
    """Write `url` to `path`, or raise DownloadFailed. `may_fetch` is asked about every redirect."""
    target = path.open("xb")

    def fetch(abandoned: threading.Event) -> None:
        hop, trust = url, ssl.create_default_context()  # The system's certificates include a company's own.
        with target, httpx.Client(headers=_HEADERS, timeout=MAX_SILENCE_S, verify=trust) as client:
            for _ in range(MAX_REDIRECTS + 1):
                with client.stream("GET", hop) as response:
                    if response.next_request is None or abandoned.is_set():
                        return _copy(response, target, settings.max_archive_size, transfer, abandoned)
                check_form(hop := without_login(str(response.next_request.url)))
                if not is_remote(hop):
                    raise OSError(f"it redirects to a {hop.partition(':')[0]}: address")
                if not may_fetch(hop):
                    raise OSError(f"it redirects to {public_url(hop)}, which allowed_urls does not list")
        raise OSError(f"it redirects more than {MAX_REDIRECTS} times")

    too_slow = OSError(f"it took more than {settings.download_timeout:g} s (download_timeout)")
    try:
        with transferring(path.name) as transfer:
            run_abandonable(fetch, settings.download_timeout, too_slow, checkpoint)
    except (OSError, ImportError, httpx.NetworkError, httpx.TimeoutException, httpx.ProxyError) as error:
        raise DownloadFailed(f"Cannot download {public_url(url)}: {error}") from None
    except (ValueError, httpx.HTTPError, httpx.InvalidURL) as error:  # Their messages may quote the query.
        raise DownloadFailed(f"Cannot download {public_url(url)}: {type(error).__name__}") from None


def _copy(
    response: httpx.Response, target: BinaryIO, max_bytes: int, transfer: Transfer, abandoned: threading.Event
) -> None:
    if response.status_code != 200:
        raise OSError(f"the server answered {response.status_code} {response.reason_phrase:.80}")
    promised, chunks = int(response.headers.get("content-length", 0)), response.iter_raw()
    try:
        while max(promised, target.tell()) <= max_bytes:
            if abandoned.is_set() or not (chunk := next(chunks, b"")):
                return
            transfer.advance(target.write(chunk))
    except httpx.RemoteProtocolError:
        raise OSError(f"the connection closed after {target.tell()} of {promised or 'its'} bytes") from None
    raise OSError(f"it is larger than {max_bytes} bytes (max_archive_size)")
