"""Carry a function and its model to another process, as they are at one moment."""

import copy
import importlib
import io
import pickle
import sys
import threading
import types
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import cloudpickle
import torch

from ts._optimize.state import is_tokenizer
from ts._optimize.writes import is_marked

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
        # Saving a tensor counts as a write to it, so one whose writes are watched is copied first.
        tensors = {number: _copied(each) for number, each in self._pickler.tensors.items()}
        torch.save(tensors, folder / _TENSORS)
        for number, script in self._pickler.scripts.items():
            torch.jit.save(copy.deepcopy(script), folder / f"{number}.script")
        for number, program in self._pickler.programs.items():
            torch.export.save(program, folder / f"{number}.pt2")


def _copied(tensor: torch.Tensor) -> torch.Tensor:
    if not is_marked(tensor):
        return tensor
    clone = tensor.detach().clone()
    return torch.nn.Parameter(clone, requires_grad=False) if isinstance(tensor, torch.nn.Parameter) else clone


def read_parcel(folder: Path) -> Any:
    objects: dict[int, Any] = torch.load(folder / _TENSORS, mmap=True, weights_only=False)
    objects |= {int(file.stem): torch.jit.load(file) for file in folder.glob("*.script")}  # type: ignore[no-untyped-call]
    objects |= {int(file.stem): torch.export.load(file).module() for file in folder.glob("*.pt2")}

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
        self.programs: dict[int, Any] = {}

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, types.ModuleType) and type(value) is not types.ModuleType:  # As torch has many.
            return importlib.import_module, (value.__name__,)
        return super().reducer_override(value)

    def persistent_id(self, value: Any) -> int | None:
        """The number under which it is stored apart. With 0 it is left out, and None pickles it."""
        if isinstance(value, torch.Tensor):
            self.tensors[id(value)] = value
        elif isinstance(value, torch.jit.ScriptModule):
            self.scripts[id(value)] = value
        elif isinstance(value, torch.fx.GraphModule) and "exported_program" in vars(value):
            self.programs[id(value)] = value.exported_program
        else:
            is_fast_path = hasattr(getattr(value, "__func__", None), "is_fast_path")
            return 0 if is_fast_path or is_tokenizer(value) else None
        return id(value)
