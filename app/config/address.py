"""Where a listener listens."""

from dataclasses import dataclass
from typing import Literal, Self
from urllib.parse import urlsplit

_FORMS = "expected http://host:port, https://host:port or unix:/path"


@dataclass(frozen=True)
class Address:
    scheme: Literal["http", "https", "unix"]
    host: str = ""
    port: int = 0
    path: str = ""

    @classmethod
    def parse(cls, text: str) -> Self:
        """Read an address; a bare `host:port` means plain HTTP. Raises ValueError."""
        if text.lower().startswith("unix:"):
            path = text[len("unix:") :]
            if not path.strip("/") or "\0" in path:
                raise ValueError(_FORMS)
            return cls("unix", path="/" + path.lstrip("/") if path.startswith("/") else path)
        parts = urlsplit(text if "://" in text else f"http://{text}")
        extras = parts.path.strip("/") or parts.query or parts.fragment or "@" in parts.netloc
        if parts.scheme not in ("http", "https") or not parts.hostname or extras or " " in parts.netloc:
            raise ValueError(_FORMS)
        if parts.port is None and "://" not in text:
            raise ValueError(_FORMS)
        if parts.scheme == "https":
            return cls("https", parts.hostname, 443 if parts.port is None else parts.port)
        return cls("http", parts.hostname, 80 if parts.port is None else parts.port)

    def __str__(self) -> str:
        if self.scheme == "unix":
            return f"unix:{self.path}"
        return f"{self.scheme}://{join_host_port(self.host, self.port)}"


def join_host_port(host: str, port: int | str) -> str:
    return f"[{host}]:{port}" if ":" in host and not host.startswith("[") else f"{host}:{port}"
