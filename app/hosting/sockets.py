"""Listening sockets: bound here, or inherited from the supervisor."""

import contextlib
import os
import resource
import socket
from collections.abc import Iterator, Mapping
from pathlib import Path

from app.config.address import Address
from app.config.settings import SettingsError

BACKLOG = 2048

_inherited: dict[str, socket.socket] = {}


def raise_open_file_limit() -> None:
    """Each connection takes a descriptor, and each child several. A Mac starts us with 256."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    for wanted in (hard, 65_536, 10_240):  # macOS has a ceiling of its own, below an unlimited `hard`.
        if 0 <= soft < wanted <= 65_536:
            with contextlib.suppress(ValueError, OSError):
                resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
                return


def inherit(descriptors: Mapping[str, int]) -> None:
    """From now on `bind` gives these, by their addresses."""
    for address, descriptor in descriptors.items():
        os.set_inheritable(descriptor, False)
        _inherited[address] = _from_descriptor(descriptor, Address.parse(address))


@contextlib.contextmanager
def bind(address: Address) -> Iterator[socket.socket]:
    """Listen on an address, or raise a SettingsError that says why not."""
    if sock := _inherited.pop(str(address), None):
        with sock:
            yield sock
        return
    try:
        sock = _listen(address)
    except (OSError, UnicodeError) as error:
        raise SettingsError(f"Cannot listen on {address}: {error}") from None
    try:
        yield sock
    finally:
        sock.close()
        if address.scheme == "unix":
            with contextlib.suppress(OSError):
                _remove_if_stale(address.path)


def _listen(address: Address) -> socket.socket:
    if address.scheme == "unix":
        _remove_if_stale(address.path)
        return socket.create_server(address.path, family=socket.AF_UNIX, backlog=BACKLOG)
    found = socket.getaddrinfo(address.host, address.port, type=socket.SOCK_STREAM)
    family, *_, where = min(found, key=lambda entry: entry[0] != socket.AF_INET)
    both = family == socket.AF_INET6 and socket.has_dualstack_ipv6()
    sock = socket.create_server(where, family=family, backlog=BACKLOG, dualstack_ipv6=both)
    return _from_descriptor(sock.detach(), address)


def _from_descriptor(descriptor: int, address: Address) -> socket.socket:
    """asyncio only turns off Nagle's algorithm for sockets that name their protocol."""
    return socket.socket(proto=0 if address.scheme == "unix" else socket.IPPROTO_TCP, fileno=descriptor)


def _remove_if_stale(path: str) -> None:
    """A killed server leaves its socket behind. A live server's, or any other file, stays."""
    if Path(path).is_socket():
        with socket.socket(socket.AF_UNIX) as probe:
            probe.settimeout(1)
            try:
                probe.connect(path)
            except ConnectionRefusedError:
                os.unlink(path)
