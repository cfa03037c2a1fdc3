"""What `preprocess` has written to. In a helper, the rest of the handler would never see it."""

import sys
import types
from collections import deque
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

MAX_WATCHED_ITEMS = 256  # Of a larger container, only the length is watched.
_OURS = Path(__file__).parents[2]

# By name, each thing's length and the thing itself. Holding it keeps its id from being used again.
Snapshot = dict[str, tuple[int, Any]]


class HandlerWrites:
    """Looks through containers, and through the objects, classes and globals of the model's own files."""

    def __init__(self, model_dir: Path, roots: Mapping[str, Any]) -> None:
        self._roots = roots
        self._modules = {name: module for name, module in sys.modules.items() if _is_in(model_dir, module)}

    def snapshot(self) -> Snapshot:
        found: Snapshot = {}
        waiting = deque(each for name, root in self._roots.items() for each in _attributes(name, root))
        waiting += self._modules.items()
        seen = set(map(id, self._roots.values()))
        while waiting:
            name, value = waiting.popleft()
            found[name] = len(value) if isinstance(value, list | dict | set | deque) else 0, value
            if id(value) not in seen and found[name][0] <= MAX_WATCHED_ITEMS:
                seen.add(id(value))
                waiting += self._parts(name, value)
        return found

    def since(self, before: Snapshot) -> str:
        """The name of something that has been written to, or nothing."""
        after = self.snapshot()
        for name in before | after:
            (old_size, old), (size, new) = (each.get(name, (-1, None)) for each in (before, after))
            if old_size != size or old is not new:
                return name.partition("[")[0]
        return ""

    def _parts(self, name: str, value: Any) -> Iterator[tuple[str, Any]]:
        if isinstance(value, dict | list | set | deque):
            items = [*value, *value.values()] if isinstance(value, dict) else value
            yield from ((f"{name}[{index}]", item) for index, item in enumerate(items))
        elif isinstance(value, types.ModuleType):
            if value.__name__ in self._modules:
                yield from _attributes(name, value)
        elif isinstance(value, type):
            if value.__module__ in self._modules:
                yield from _attributes(name, value)
        elif type(value).__module__ in self._modules or isinstance(value, types.SimpleNamespace):
            yield from _attributes(name, value)


def _attributes(name: str, owner: Any) -> Iterator[tuple[str, Any]]:
    # Python keeps its own notes, such as the warnings that it has shown, under names like __this__.
    items = getattr(owner, "__dict__", {}).items()
    return ((f"{name}.{key}", value) for key, value in items if not key.endswith("__"))


def _is_in(folder: Path, module: Any) -> bool:
    """Whether it is one of the model's files. A folder that is served in place may hold libraries too."""
    file = Path(getattr(module, "__dict__", {}).get("__file__") or "")
    inside = file.is_relative_to(folder) and not file.is_relative_to(_OURS)
    return inside and "site-packages" not in file.relative_to(folder).parts
