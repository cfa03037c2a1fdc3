"""Carry a function and its model to another process, as they are at one moment."""

import io
import pickle
import sys
import threading
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import cloudpickle
import torch

from ts._optimize.state import is_tokenizer

_OBJECTS, _TENSORS = "objects.pickle", "tensors.pt"
_registry_lock = threading.Lock()  # cloudpickle has one list of the modules to copy, for all threads.


class Parcel:
    """Making one is quick, since it only refers to the tensors. `write` copies them.

    The code of `own_modules` travels in the parcel, with the globals that it names. So the other process
    never imports a handler, and sees those globals as they are now.
    """

    def __init__(self, contents: Any, own_modules: Iterable[str]) -> None:
        self._pickled = io.BytesIO()
        self._pickler = _Pickler(self._pickled)
        with _registry_lock:
            names = set(own_modules) - cloudpickle.list_registry_pickle_by_value()
            modules = list(filter(None, map(sys.modules.get, names)))
            for module in modules:
                cloudpickle.register_pickle_by_value(module)
            try:
                self._pickler.dump(contents)
            finally:
                for module in modules:
                    cloudpickle.unregister_pickle_by_value(module)

    def write(self, folder: Path) -> None:
        (folder / _OBJECTS).write_bytes(self._pickled.getbuffer())
        torch.save(self._pickler.tensors, folder / _TENSORS)
        for number, script in self._pickler.scripts.items():
            torch.jit.save(script, folder / f"{number}.script")


def read_parcel(folder: Path) -> Any:
    objects: dict[int, Any] = torch.load(folder / _TENSORS, mmap=True, weights_only=False)
    objects |= {int(file.stem): torch.jit.load(file) for file in folder.glob("*.script")}  # type: ignore[no-untyped-call]

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, number: int) -> Any:
            return objects[number] if number else None

    with (folder / _OBJECTS).open("rb") as source:
        return Unpickler(source).load()


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, target: io.BytesIO) -> None:
        super().__init__(target)
        self.tensors: dict[int, torch.Tensor] = {}
        self.scripts: dict[int, torch.jit.ScriptModule] = {}

    def persistent_id(self, value: Any) -> int | None:
        """The number under which it is stored apart. With 0 it is left out, and None pickles it."""
        if isinstance(value, torch.Tensor):
            self.tensors[id(value)] = value
        elif isinstance(value, torch.jit.ScriptModule):
            self.scripts[id(value)] = value
        else:
            is_fast_path = hasattr(getattr(value, "__func__", None), "is_fast_path")
            return 0 if is_fast_path or is_tokenizer(value) else None
        return id(value)
