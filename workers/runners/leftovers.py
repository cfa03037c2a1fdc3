"""Give back the memory of a thread worker that has ended, whatever still refers to its code."""

import atexit
import contextlib
import gc
import threading
import time
from collections.abc import Iterable
from types import FunctionType, ModuleType
from typing import Any, NoReturn

from workers import host
from workers.outcome import Interrupted

QUIET_S = 0.2  # A collection waits until no worker has ended for this long,
MAX_DELAY_S = 3.0  # or for this long in all.

_lock = threading.Lock()
_last_ended: float | None = None  # None unless a collection is due.


class _Ended:
    """Stands in for each name of a module that was taken apart. Code that still runs stops on using it."""

    def _stop(self, *_: object, **__: object) -> NoReturn:
        raise Interrupted

    __getattr__ = __call__ = __getitem__ = __bool__ = __iter__ = _stop


_ENDED = _Ended()


def take_apart(modules: Iterable[ModuleType], *instances: object) -> None:
    """Empty a model's private modules, with their classes and instances.

    A library's cache, such as that of `typing`, may keep one class for ever, and through it the whole model.
    """
    namespaces = [vars(module) for module in modules]
    own = {namespace.get("__name__") for namespace in namespaces}
    for instance in instances:
        _empty(instance, own)
    for namespace in reversed(namespaces):
        # Imports come first and so go last, since a `__del__` may need them.
        for name in reversed([name for name in namespace.copy() if not name.startswith("__")]):
            _empty(namespace.get(name), own)
            namespace[name] = _ENDED


def _empty(value: Any, own: set[Any]) -> None:
    kind = type(value)
    with contextlib.suppress(Exception, Interrupted):  # A class may forbid it, with code of the handler's.
        if kind is FunctionType and value.__module__ in own:
            atexit.unregister(value)
        elif issubclass(kind, type) and value.__module__ in own:
            for name in [name for name in vars(value) if not name.startswith("__")]:
                type.__delattr__(value, name)
        elif kind.__module__ in own and not hasattr(kind, "__del__"):
            vars(value).clear()


def collect_soon() -> None:
    """A model is full of cycles. One collection scans all of torch, so workers that end together share it."""
    global _last_ended
    with _lock:
        due, _last_ended = _last_ended is not None, time.monotonic()
    if not due:
        threading.Thread(target=_collect, name="collector", daemon=True).start()


def _collect() -> None:
    global _last_ended
    latest = time.monotonic() + MAX_DELAY_S
    while (wait_s := min((_last_ended or 0) + QUIET_S, latest) - time.monotonic()) > 0:
        time.sleep(wait_s)
    with _lock:
        _last_ended = None
    gc.collect()
    host.trim_heap()
