"""What the owner publishes, so that a follower can mirror its registry."""

from pathlib import Path
from typing import NamedTuple

from app.config.settings import ModelSettings
from app.config.traffic import Split
from app.processes.parts import Assignment
from app.registry.resolve import Resolved
from app.service.access import Keys
from workers.spec import ModelSpec


class Listing(NamedTuple):
    """A model's entry in the registry."""

    url: str
    declared: ModelSettings
    resolved: Resolved
    hidden: bool
    workflow: str
    is_default: bool


class PoolConfig(NamedTuple):
    spec: ModelSpec
    at_startup: bool
    opened: bool
    assignment: Assignment
    listing: Listing | None  # It is None while the model is being registered.


class RegistrySnapshot(NamedTuple):
    """Everything, as of one moment."""

    keys: list[str]  # Of the pools that there are, in the registry's order.
    changed: dict[str, PoolConfig]  # Since the snapshot that this follower got last.
    started: bool
    startup_errors: dict[str, str]
    traffic: dict[str, Split]
    access: Keys
    scratch: list[Path]  # The owner's scratch folders, which a follower locks too.
