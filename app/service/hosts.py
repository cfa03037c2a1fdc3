"""Which names a server answers to.

Whoever owns a name can point it at 127.0.0.1. A browser then lets that name's pages call a local server and
read its replies, and only the Host header tells those calls from the user's own.
"""

import re
from fnmatch import fnmatchcase
from functools import lru_cache

from app.config.listen import ip_address
from app.config.settings import Settings

MAX_HOST_BYTES = 300  # The longest name, and a port.


class Hosts:
    def __init__(self, settings: Settings) -> None:
        self._patterns = ["localhost", "*.localhost", *map(_name_in, settings.allowed_hosts)]
        if origin := settings.cors_allowed_origin.partition("://")[2]:  # Its pages may read replies anyway.
            self._patterns.append(_name_in(origin))
        self._is_ours = lru_cache(maxsize=256)(self._matches)

    def __contains__(self, host: bytes) -> bool:
        """`host` is the value of a Host header."""
        return len(host) <= MAX_HOST_BYTES and self._is_ours(host)

    def _matches(self, host: bytes) -> bool:
        name = _name_in(host.decode("latin-1"))
        if not name or ip_address(name):  # No look-up in DNS led the client here.
            return True
        return any(fnmatchcase(name, pattern) for pattern in self._patterns)


def _name_in(host: str) -> str:
    return re.sub(r":\d*$", "", host).strip("[]").removesuffix(".").lower()
