"""Which parts of the API answer at which address."""

import enum

from app.config.address import Address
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
