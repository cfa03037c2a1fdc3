"""Get a model's engine in the background: from the cache, or else from a converter's process."""

import contextvars
import functools
import hashlib
import platform
import shutil
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any, Generic, TypeVar

import numpy as np

from ts._optimize.engines.cache import Cache, Entry
from ts._optimize.engines.converter import run_converter
from ts._optimize.engines.digest import digest
from ts._optimize.engines.parcel import Parcel
from ts._optimize.optimizer import PREPARING, Optimizer, Unsafe
from ts._optimize.state import ModelState

T = TypeVar("T")

CONVERTER_BYTES = 2**30  # What its libraries take. It also holds a few copies of the weights.
CONVERTER_COPIES = 3


class Conversion(Generic[T]):
    """One fast path that is being made, under the name `path`. The worker asks `take` before each call.

    `convert(folder)` runs in another process, so it is a module's function or a partial of one. It writes
    files into the folder and returns facts about them, or raises to refuse the model. Either result is
    cached for this `subject`, which holds everything that the files depend on, and for these `libraries`.
    `load(entry)` then runs in a thread of this process, and its result is what `take` returns.

    Without `convert`, it only looks in the cache, and says nothing if the entry is not there.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        path: str,
        subject: Any,
        *,
        libraries: Sequence[str],
        convert: Callable[[Path], dict[str, Any]] | None,
        load: Callable[[Entry], T],
    ) -> None:
        self.path = path
        self.pending, self.has_failed = True, False
        self._optimizer = optimizer
        self._result: Future[T | None] = Future()
        self._cancelled = threading.Event()
        try:
            state = ModelState(subject)
            parcel = convert and Parcel(convert, state.own_modules)
        except Exception as error:  # Pickling may run the model's own code.
            self._result.set_exception(error.with_traceback(None))
            return
        if parcel:
            optimizer.leave_out(path, PREPARING)
        job = _Job(optimizer, path, state, libraries, parcel, self._cancelled)
        work = functools.partial(_fulfil, self._result, lambda: (entry := job.entry()) and load(entry))
        run = contextvars.copy_context().run
        optimizer.after_load(threading.Thread(target=run, args=(work,), name="engine", daemon=True).start)

    def cancel(self) -> None:
        """The result is no longer wanted. A converter that has started goes on, for the cache's sake."""
        self._cancelled.set()
        self.pending, self._result = False, Future()

    def take(self) -> T | None:
        """The engine, once. If there will be none, the optimizer's record says why."""
        if not (self.pending and self._result.done()):
            return None
        self.pending = False
        result, self._result = self._result, Future()
        if isinstance(error := result.exception(), Exception):
            self.has_failed = True
            self._optimizer.drop(self.path, error)
            return None
        return result.result()


@dataclass
class _Job:
    """The background thread's part."""

    _optimizer: Optimizer
    _path: str
    _state: ModelState
    _libraries: Sequence[str]
    _parcel: Parcel | None
    _cancelled: threading.Event

    @property
    def _cache(self) -> Cache:
        assert self._optimizer.engine_cache is not None
        return self._optimizer.engine_cache

    def entry(self) -> Entry | None:
        key = self._key()
        entry = self._cache.find(key)
        if entry is None and self._parcel is not None:
            with self._cache.draft() as draft:
                entry = self._cache.find(key) or self._convert(key, self._parcel, draft)
        if entry is None or not self._is_wanted:
            return None
        if "refused" in entry.facts:
            raise Unsafe(entry.facts["refused"])
        return entry

    @property
    def _is_wanted(self) -> bool:
        return not (self._cancelled.is_set() or self._optimizer.ended.is_set())

    def _key(self) -> str:
        versions = [version(each) for each in ("torch", *self._libraries)]
        parts = self._path, digest(self._state), versions, _this_machine_and_code()
        return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]

    def _convert(self, key: str, parcel: Parcel, draft: Path) -> Entry | None:
        if not self._is_wanted:
            return None
        weights = sum(each.nbytes for each in self._state.tensors)
        if (needed := CONVERTER_BYTES + CONVERTER_COPIES * weights) > (
            free := self._optimizer.available_memory()
        ):
            raise Unsafe(
                f"converting it takes about {needed / 1e9:.1f} GB of memory, and {free / 1e9:.1f} is free"
            )
        if shutil.disk_usage(draft).free < CONVERTER_COPIES * weights:
            raise Unsafe(f"the disk of {self._cache.folder} has too little room")
        parcel.write(draft)
        if self._key() != key:
            raise Unsafe("its weights changed while they were being copied")
        return self._cache.add(key, *run_converter(draft, self._optimizer.mark_expendable))


def _fulfil(result: Future[T], work: Callable[[], T]) -> None:
    try:
        result.set_result(work())
    except Exception as error:
        result.set_exception(error.with_traceback(None))  # Its frames hold the model.


@functools.cache
def _this_machine_and_code() -> str:
    """What was quicker on one CPU may not be on another, and our own code decides what an entry holds."""
    sources = b"".join(file.read_bytes() for file in sorted(Path(__file__).parent.glob("*.py")))
    instructions = np.show_config(mode="dicts")["SIMD Extensions"]
    return repr((platform.system(), platform.machine(), instructions, hashlib.sha256(sources).hexdigest()))
