"""A helper has its own copy of the handler. This finds the writes that would make the copies differ."""

import contextlib
import inspect
import sys
import types
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

MAX_WATCHED_ITEMS = 256  # Of a larger container, only the length is watched.
_OURS = Path(__file__).parents[2]

# By name, each thing and what else shows a write to it. Holding the thing keeps its id from being used again.
Snapshot = dict[str, tuple[Any, object]]


class HandlerState:
    """Looks into containers, and into the objects, classes, functions and globals of the model's files."""

    def __init__(self, model_dir: Path, handler: Any, context: Any, stage: str) -> None:
        self._handler, self._context = handler, context
        self._modules = {name: module for name, module in sys.modules.items() if _is_in(model_dir, module)}
        self._names_read = self._names_used_by(stage)
        self._at_fork = self._snapshot(only_read=True)
        self.written = ""  # The name of something that the stage wrote to when it was last watched.

    def unshareable(self) -> str:
        """The name of an iterator or an open file that the stage uses. Using one changes it unseen."""
        return next((name for name, (value, _) in self._at_fork.items() if isinstance(value, Iterator)), "")

    def watch(self, prepare: Callable[[], Any], arguments: Any) -> Any:
        """Run the stage and return its result. `written` is set even if it raises."""
        before = self._snapshot(arguments)
        try:
            return prepare()
        finally:
            self.written = _difference(before, self._snapshot(arguments), self._context)

    def changed_since_fork(self) -> str:
        """The name of something that the stage reads and the worker has written to, or nothing."""
        return _difference(self._at_fork, self._snapshot(only_read=True), self._context)

    def _snapshot(self, arguments: Any = None, *, only_read: bool = False) -> Snapshot:
        waiting = deque([("self", self._handler), *self._modules.items()])
        if not only_read:
            waiting += [("context", self._context), ("its argument", arguments)]
        found: Snapshot = {}
        seen = {id(self._context)} if only_read else set()
        while waiting:
            name, value = waiting.popleft()
            found[name] = value, _fingerprint(value)
            if id(value) not in seen:
                seen.add(id(value))
                waiting += self._parts(name, value, only_read)
        return found

    def _parts(self, name: str, value: Any, only_read: bool) -> Iterator[tuple[str, Any]]:
        if isinstance(value, dict | list | tuple | set | deque):
            if len(value) <= MAX_WATCHED_ITEMS:
                items = [*value, *value.values()] if isinstance(value, dict) else [*value]
                yield from ((f"{name}[{index}]", item) for index, item in enumerate(items))
        elif inspect.isfunction(value) and value.__module__ in self._modules:
            yield from ((f"{name}.{key}", part) for key, part in _kept_by(value).items())
        elif value is self._handler or value is self._context or self._is_own(value):
            for key, part in _attributes(value).items():
                is_read = key in self._names_read or isinstance(part, type | types.ModuleType)
                # Python keeps its own notes, such as the warnings shown, under names like __this__.
                if (is_read or not only_read) and not key.endswith("__"):
                    yield f"{name}.{key}", part

    def _is_own(self, value: Any) -> bool:
        if isinstance(value, types.ModuleType):
            return value.__name__ in self._modules
        kind = value if isinstance(value, type) else type(value)
        return kind.__module__ in self._modules or isinstance(value, types.SimpleNamespace)

    def _names_used_by(self, stage: str) -> set[str]:
        """Every name in the stage's code, and in the model's functions that those names lead to."""
        members = (value for module in self._modules.values() for value in vars(module).values())
        classes = [value for value in members if isinstance(value, type) and self._is_own(value)]
        codes = defaultdict[str, list[types.CodeType]](list)
        for owner in (*self._modules.values(), *classes, *type(self._handler).__mro__):
            for name, value in vars(owner).items():
                if isinstance(value, property | staticmethod | classmethod):
                    value = value.fget if isinstance(value, property) else value.__func__
                if inspect.isfunction(value):
                    codes[name] += value.__code__, getattr(inspect.unwrap(value), "__code__", value.__code__)
        names, waiting = {stage, "__call__"}, [*codes.pop(stage, ()), *codes.pop("__call__", ())]
        while waiting:
            code = waiting.pop()
            waiting += (each for each in code.co_consts if isinstance(each, types.CodeType))
            for name in (*code.co_names, *(each for each in code.co_consts if isinstance(each, str))):
                names.add(name)
                waiting += codes.pop(name, ())
        return names


def _attributes(value: Any) -> dict[str, Any]:
    found = dict(getattr(value, "__dict__", {}))
    if hasattr(type(value), "__slots__"):
        members = (each for cls in type(value).__mro__ for each in vars(cls).items())
        found |= {key: getattr(value, key, None) for key, each in members if inspect.ismemberdescriptor(each)}
    return found


def _kept_by(function: types.FunctionType) -> dict[str, Any]:
    """Its attributes, the defaults of its parameters and the variables of its closure."""
    kept = {**vars(function), "defaults": function.__defaults__, **(function.__kwdefaults__ or {})}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # The variable has no value yet.
            kept[name] = cell.cell_contents
    return kept


def _difference(before: Snapshot, after: Snapshot, context: Any) -> str:
    """The name of something that has been written to. Keeping the context, as handlers do, is no write."""
    for name in before | after:
        (old, old_mark), (new, mark) = (each.get(name, (None, -1)) for each in (before, after))
        if (old is not new or old_mark != mark) and new is not context:
            return name.partition("[")[0]
    return ""


def _fingerprint(value: Any) -> object:
    if isinstance(value, list | dict | set | deque | bytearray):
        return len(value)
    if (numpy := sys.modules.get("numpy")) and isinstance(value, numpy.ndarray):
        return value.size <= MAX_WATCHED_ITEMS and value.tobytes()
    if (torch := sys.modules.get("torch")) and isinstance(value, torch.Tensor):
        return value.is_inference() or value._version
    return None


def _is_in(folder: Path, module: Any) -> bool:
    """Whether it is one of the model's files. A folder that is served in place may hold libraries too."""
    file = Path(getattr(module, "__dict__", {}).get("__file__") or "")
    inside = file.is_relative_to(folder) and not file.is_relative_to(_OURS)
    return inside and "site-packages" not in file.relative_to(folder).parts
