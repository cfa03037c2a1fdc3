"""Whose code makes sense of a request's body. Bytes that a handler reads for itself are left as they came."""

import inspect
from typing import Any, Literal

from workers.handling import plain

# A plain function has its JSON and text read for it, and reads any other bytes itself.
# A typed one is read for too, by the names of its parameters.
Reader = Literal["handler", "plain", "relight", "typed"]


def reader_of(target: Any) -> Reader:
    """`target` is a handler's instance or function."""
    if plain.is_plain(target):
        return "plain"
    steps = [getattr(target, name) for name in ("handle", "preprocess") if hasattr(target, name)]
    modules = [getattr(inspect.unwrap(step), "__module__", None) or "" for step in steps]
    built_in = modules and all(module.startswith(("ts.", "workers.")) for module in modules)
    return "relight" if built_in else "handler"
