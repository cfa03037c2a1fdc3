"""Which parts of the API answer at which address, and who can reach them."""

import argparse
import enum
import ipaddress
import os
import sys
from pathlib import Path

from app.config.address import Address, join_host_port
from app.config.settings import Settings


class Surface(enum.Flag):
    INFERENCE = enum.auto()
    MANAGEMENT = enum.auto()
    METRICS = enum.auto()


def own_addresses(settings: Settings) -> dict[Address, Surface]:
    """The addresses besides the inference address, and what answers on each."""
    wanted = [(settings.management_address, Surface.MANAGEMENT)]
    if settings.enable_metrics_api:
        wanted.append((settings.metrics_address, Surface.METRICS))
    found: dict[Address, Surface] = {}
    for text, surface in wanted:
        if text:
            address = Address.parse(text)
            found[address] = found.get(address, surface) | surface
    return found


def exposure_warnings(settings: Settings) -> list[str]:
    """For settings that are each fine, and together let anyone on the network manage the server."""
    harm = "run code here by registering a model" if settings.enable_model_api else "stop every model"
    return [
        f"Management is served with no key on {name} {address}, so anyone who can reach it can {harm}. "
        "Turn authorization on, or give management an address on 127.0.0.1"
        for name, address in open_to_the_network(settings).items()
    ]


def main_address(settings: Settings) -> str:
    """Where predictions are answered."""
    return _bound_by_uvicorn() or settings.inference_address


def open_to_the_network(settings: Settings) -> dict[str, str]:
    """The addresses beyond loopback at which management needs no key, by their names."""
    if settings.authorization != "off":
        return {}
    listeners = {"grpc_management_address": settings.grpc_management_address}
    if settings.management_address:
        listeners["management_address"] = settings.management_address
    else:
        listeners["the inference address"] = main_address(settings)
    return {name: address for name, address in listeners.items() if address and not is_local(address)}


def is_local(text: str) -> bool:
    """Whether only this machine can reach a listener at this address."""
    try:
        address = Address.parse(text)
    except ValueError:
        return False
    return address.scheme == "unix" or is_loopback(address.host)


def is_loopback(host: str) -> bool:
    address = ip_address(host)
    return address.is_loopback if address else host == "localhost"


def ip_address(text: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(text.removeprefix("::ffff:"))  # That is IPv4 on an IPv6 socket.
    except ValueError:
        return None


def _bound_by_uvicorn() -> str | None:
    """uvicorn binds its port after our start-up and never tells us where, so its arguments are read."""
    if "uvicorn" not in Path(sys.argv[0]).parts[-2:]:
        return None
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    for name, default in ("host", "127.0.0.1"), ("port", "8000"), ("uds", ""):
        parser.add_argument(f"--{name}", default=os.environ.get(f"UVICORN_{name.upper()}", default))
    given, _ = parser.parse_known_args()
    return f"unix:{given.uds}" if given.uds else f"http://{join_host_port(given.host, given.port)}"
