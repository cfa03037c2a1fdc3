"""Which URLs may be fetched, and how one is shown."""

import re
from collections.abc import Sequence
from urllib.parse import unquote, urlsplit

from workers.errors import BadRequest, ModelNotFound
from workers.failures import public_part

MAX_URL_CHARS = 8192


class DownloadFailed(BadRequest):
    wire_type = "DownloadArchiveException"


def is_url(text: str) -> bool:
    return re.match(r"[a-z][a-z0-9+.-]*://", text, re.IGNORECASE) is not None


def is_path(target: str) -> bool:
    """Whether a target is neither a URL nor a hub's model."""
    return not (is_url(target) or target.startswith("hf:"))


def is_remote(text: str) -> bool:
    return text.lower().startswith(("http://", "https://"))


def without_login(url: str) -> str:
    return re.sub(r"(?<=://)[^/?#]*@", "", url, count=1)


def public_url(url: str) -> str:
    """Fit for logs, errors and descriptions: no password, and no signed query."""
    scheme, separator, rest = url.partition("://")
    return f"{scheme}://{public_part(rest)}" if separator else url


def file_name(url: str) -> str:
    """The last part of the path, if that makes an ordinary file name."""
    name = unquote(urlsplit(url).path).rpartition("/")[2]
    return name if re.fullmatch(r"\w[\w.+ -]*", name) and len(name.encode()) <= 200 else "download.mar"


def check_form(url: str) -> None:
    if len(url) > MAX_URL_CHARS or not url.isprintable():
        raise BadRequest(f"A url must be printable text of at most {MAX_URL_CHARS} characters")
    try:
        _ = is_url(url) and urlsplit(url).port
    except ValueError:
        raise BadRequest(f"{public_url(url)} has no valid host and port") from None


def is_allowed(url: str, allowed_urls: Sequence[str]) -> bool:
    """Judge what will really be fetched: a login, a fragment or `..` could dress it up as another URL."""
    if ".." in re.split(r"[/\\;]", unquote(urlsplit(url).path)):
        return False
    fetched = without_login(url).partition("#")[0]
    return any(re.fullmatch(pattern, fetched, re.IGNORECASE) for pattern in allowed_urls)


def not_allowed(url: str) -> ModelNotFound:
    """It begins with the words that TorchServe's clients match on."""
    return ModelNotFound(
        f"Given URL {public_url(url)} does not match any allowed URL(s): "
        "it is outside the model store, and allowed_urls does not list it"
    )
