"""Turns what a dead server left behind into stored failures."""

import contextlib
from pathlib import Path

from app.failures.store import Store
from app.failures.tables import StoreError


def open_store(state_dir: Path) -> Store:
    """For a reader with no server. It removes what is too old, if it may write."""
    store = Store(state_dir)
    with contextlib.suppress(StoreError):
        store.expire()
    return store
