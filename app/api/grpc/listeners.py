"""The gRPC ports: which services answer on each, and how they open and close."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator
from typing import Literal

import anyio
import grpc

from app.api.grpc import inference, management, oip, standard
from app.api.grpc.calls import BoundMethod, Service
from app.config.address import Address
from app.config.settings import Settings, SettingsError
from app.hosting.sockets import bind
from app.hosting.tls import pem_paths, server_context
from app.server import Server

log = logging.getLogger("relight.grpc")

Role = Literal["inference", "management"]

_SERVICES: dict[Role, list[Service]] = {
    "inference": [inference.service, oip.service],
    "management": [management.service],
}
_MAX_OPTION = 2**31 - 1  # gRPC's options are C ints.


@contextlib.asynccontextmanager
async def listening(server: Server) -> AsyncIterator[None]:
    settings = server.settings
    credentials = _credentials(settings) if settings.enable_grpc_ssl else None
    closing = anyio.Event()
    listeners: list[grpc.aio.Server] = []
    try:
        for address, roles in _addresses(settings).items():
            listener = grpc.aio.server(options=_options(settings, roles[0]))
            _add_services(listener, [found for role in roles for found in _SERVICES[role]], server, closing)
            port = _open_port(listener, address, roles[0], credentials)
            await listener.start()
            listeners.append(listener)
            where = f"{address.rpartition(':')[0]}:{port}{' with TLS' if credentials else ''}"
            log.info("Serving gRPC %s on %s", " and ".join(roles), where)
        yield
    finally:
        server.drain()  # A host that keeps signals to itself has not said so yet.
        closing.set()
        # At shutdown_timeout the server fails what is left; the extra second lets those answers out.
        with anyio.CancelScope(shield=True):
            await asyncio.gather(*(listener.stop(settings.shutdown_timeout + 1) for listener in listeners))


def _addresses(settings: Settings) -> dict[str, list[Role]]:
    found: dict[str, list[Role]] = {}
    for role in _SERVICES:
        if address := getattr(settings, f"grpc_{role}_address"):
            found.setdefault(address, []).append(role)
    return found


def _options(settings: Settings, role: Role) -> list[tuple[str, int]]:
    options = {
        "grpc.so_reuseport": 0,  # By default a second server would silently share the port's calls.
        "grpc.max_receive_message_length": settings.max_request_size,
        "grpc.max_connection_age_ms": settings.grpc_max_connection_age_ms.get(role),
        "grpc.max_connection_age_grace_ms": settings.grpc_max_connection_age_grace_ms.get(role),
    }
    return [(name, min(value, _MAX_OPTION)) for name, value in options.items() if value is not None]


def _add_services(
    listener: grpc.aio.Server, services: list[Service], server: Server, closing: anyio.Event
) -> None:
    names = [name for service in services for name in (service.name, *service.aliases)]
    services = [*services, standard.health(names)]
    for service in [*services, standard.reflection([each.name for each in services])]:
        handlers = {
            name: BoundMethod(server, closing, f"{service.name}.{name}", method).handler()
            for name, method in service.methods.items()
        }
        for name in service.name, *service.aliases:
            listener.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(name, handlers)])


def _open_port(
    listener: grpc.aio.Server, address: str, role: Role, credentials: grpc.ServerCredentials | None
) -> int:
    try:
        # gRPC does not say why it cannot bind, and is content with any one of a name's addresses.
        with bind(Address.parse(address)):
            pass
        if credentials is None:
            return listener.add_insecure_port(address)
        return listener.add_secure_port(address, credentials)
    except (SettingsError, RuntimeError) as error:
        cause = str(error).partition(": ")[2] if isinstance(error, SettingsError) else error
        raise SettingsError(f"Cannot listen for gRPC on {address} (grpc_{role}_address): {cause}") from None


def _credentials(settings: Settings) -> grpc.ServerCredentials:
    certificate, key = pem_paths(settings)
    # gRPC would report a bad pair as a port that it cannot bind.
    server_context(settings.model_copy(update={"certificate_file": certificate, "private_key_file": key}))
    return grpc.ssl_server_credentials([(key.read_bytes(), certificate.read_bytes())])
