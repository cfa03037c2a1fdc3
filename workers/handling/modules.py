"""An archive's own modules, and a private copy of them for each thread worker."""

import builtins
import contextlib
import importlib.util
import os
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from importlib.machinery import EXTENSION_SUFFIXES, ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

_OUR_ROOT = Path(__file__).parents[2]
_OUR_PACKAGES = frozenset({"relight", "workers"})  # Those that a child uses.
_OUR_FOLDERS = tuple(
    f"{root / package}{os.sep}" for package in _OUR_PACKAGES for root in (_OUR_ROOT, _OUR_ROOT.resolve())
)

_shown_names: set[str] = set()  # The private names that `sys.modules` holds just now, of any model.


def own_module_file(model_dir: Path, name: str) -> Path | None:
    """The file that `import name` would run from the archive; for a namespace package, its folder."""
    if not name or not all(name.split(".")):
        return None
    base = model_dir.joinpath(*name.split("."))
    files = [base / "__init__.py", *(base.with_name(base.name + end) for end in (".py", *EXTENSION_SUFFIXES))]
    return next((file for file in files if os.path.isfile(file)), base if os.path.isdir(base) else None)


def imported(name: str) -> Any:
    """The module, or None until it has been imported in full. Another thread may be halfway through it."""
    module = sys.modules.get(name)
    return None if module is None or getattr(module.__spec__, "_initializing", False) else module


def is_private(module: ModuleType) -> bool:
    """Whether it may be some model's own. A namespace package cannot tell, and holds no code."""
    return getattr(module, "__file__", None) is None or isinstance(module.__loader__, _Loader)


@dataclass(eq=False)
class _OwnFinder:
    """Imports the named modules from the archive, always from their source and with these builtins."""

    model_dir: Path
    names: frozenset[str]
    scope: Mapping[str, Any] | None = None

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name.partition(".")[0] not in self.names:
            return None
        spec = PathFinder.find_spec(name, path or [os.fspath(self.model_dir)])
        if spec is not None and isinstance(spec.loader, SourceFileLoader):
            spec.loader = _Loader(name, spec.loader.path, self.scope)
        return spec


class _Loader(SourceFileLoader):
    def __init__(self, name: str, path: str, scope: Mapping[str, Any] | None) -> None:
        super().__init__(name, path)
        self._scope = scope

    def get_code(self, fullname: str) -> CodeType:
        # No bytecode cache: it misses an edit within the same second, and litters the user's folder.
        return self.source_to_code(self.get_data(self.path), self.path)

    def exec_module(self, module: ModuleType) -> None:
        if self._scope is not None:
            vars(module)["__builtins__"] = self._scope
        super().exec_module(module)


def import_from_archive(model_dir: Path, names: frozenset[str]) -> None:
    """In a child: from now on these names mean the archive's modules, even where we have the same name."""
    sys.meta_path.insert(0, _OwnFinder(model_dir, names))
    if (shadowed := names & _OUR_PACKAGES) and not model_dir.samefile(_OUR_ROOT):
        builtins.__import__ = _ShadowedPackages(model_dir, shadowed).import_


class _ShadowedPackages:
    """Our packages whose names an archive has taken. Import statements in our own files still find them.

    Importing them all beforehand would bring torch and pydantic, so this goes on loading them on demand.
    """

    def __init__(self, model_dir: Path, names: frozenset[str]) -> None:
        self._model_dir = model_dir
        self._names = names
        self._lock = threading.RLock()
        self._usual_import = builtins.__import__
        self._modules = {name: each for name, each in sys.modules.items() if name.partition(".")[0] in names}
        for name, module in self._modules.items():
            del sys.modules[name]
            self._publish(name, module)

    def import_(
        self,
        name: str,
        globals: Mapping[str, Any] | None = None,
        locals: Mapping[str, Any] | None = None,
        fromlist: Sequence[str] | None = (),
        level: int = 0,
    ) -> ModuleType:
        by_us = str((globals or {}).get("__file__")).startswith(_OUR_FOLDERS)
        # We import a submodule only with `from`. Without it, pickle is asking for one of the archive's.
        if not (by_us and (name.partition(".")[0] if fromlist else name) in self._names):
            return self._usual_import(name, globals, locals, fromlist, level)
        with self._lock:
            module = self._load(name)
            for item in fromlist or ():
                if not hasattr(module, item):
                    self._load(f"{name}.{item}")
        return module

    def _load(self, name: str) -> ModuleType:
        package, _, last = name.rpartition(".")
        parent = self._load(package) if package else None  # Its own imports may load `name`.
        if name not in self._modules:
            spec = PathFinder.find_spec(name, parent.__path__ if parent else [os.fspath(_OUR_ROOT)])
            assert spec is not None and spec.loader is not None
            module = self._modules[name] = importlib.util.module_from_spec(spec)
            self._publish(name, module)
            try:
                spec.loader.exec_module(module)
            except BaseException:
                del self._modules[name]
                raise
            if parent:
                setattr(parent, last, module)
        return self._modules[name]

    def _publish(self, name: str, module: ModuleType) -> None:
        """pickle finds a class through `sys.modules`, so ours are there too, under a name that is free."""
        free_name = f"{name}_of_relight" if own_module_file(self._model_dir, name) else name
        sys.modules[free_name] = module
        for value in vars(module).values():
            if isinstance(value, type) and value.__module__ == name:
                value.__module__ = free_name


class PrivateModules:
    """Between `show` and `hide` they sit in `sys.modules` under their real names, as pickles need.

    At other times only their own `import` statements find them. Only one set may be shown at a time:
    the caller of `show` holds the load lock, and `take_lock` gets it for a module imported late.
    """

    def __init__(
        self,
        model_dir: Path,
        names: frozenset[str],
        take_lock: Callable[[], contextlib.AbstractContextManager[None]],
    ) -> None:
        self._model_dir = model_dir
        self._names = names
        self._take_lock = take_lock
        self._modules: dict[str, ModuleType] = {}
        self._finder = _OwnFinder(model_dir, names, {**vars(builtins), "__import__": self._import})
        self._lock = threading.Lock()
        self._path_before: list[str] | None = None  # Not None while shown.

    @property
    def modules(self) -> list[ModuleType]:
        return list(self._modules.values())

    def show(self) -> None:
        with self._lock:
            self._path_before = list(sys.path)
            _shown_names.update(self._names)
            sys.modules.update(self._modules)
            sys.meta_path = [self._finder, *sys.meta_path]  # A new list: other threads are walking the old.

    def hide(self) -> None:
        """Safe to call twice and from any thread, since the watchdog does it for a load that hangs."""
        with self._lock:
            if self._path_before is None:
                return
            sys.meta_path = [finder for finder in sys.meta_path if finder is not self._finder]
            for name in list(sys.modules):
                if name.partition(".")[0] in self._names:
                    self._modules[name] = sys.modules.pop(name)
            # The handler may have put its own folder on the path, where the next model would look too.
            added = set(sys.path) - set(self._path_before)
            sys.path[:] = [entry for entry in sys.path if entry not in added or not self._is_inside(entry)]
            self._path_before = None
            _shown_names.difference_update(self._names)

    def release_import_locks(self) -> None:
        """A hung import would block every later import of its name, though that is another model's file."""
        locks = importlib._bootstrap._module_locks  # type: ignore[attr-defined]
        for name in list(locks):
            if name.partition(".")[0] in self._names:
                locks.pop(name, None)

    def _is_inside(self, entry: str) -> bool:
        return not os.path.isabs(entry) or Path(entry).resolve().is_relative_to(self._model_dir.resolve())

    @contextlib.contextmanager
    def _shown(self) -> Iterator[None]:
        with self._take_lock():
            try:
                self.show()
                yield
            finally:
                self.hide()

    def _import(
        self,
        name: str,
        globals: Mapping[str, Any] | None = None,
        locals: Mapping[str, Any] | None = None,
        fromlist: Sequence[str] | None = (),
        level: int = 0,
    ) -> ModuleType:
        package = (globals or {}).get("__package__")
        absolute = importlib.util.resolve_name("." * level + name, package) if level and package else name
        top = absolute.partition(".")[0]
        if self._path_before is not None:
            return builtins.__import__(name, globals, locals, fromlist, level)
        if top in self._names:
            module = self._modules.get(absolute)
            if module is not None and all(hasattr(module, item) for item in fromlist or ()):
                return module if fromlist else self._modules[top]
        elif top not in _shown_names:
            module = builtins.__import__(name, globals, locals, fromlist, level)
            if not isinstance(getattr(module, "__loader__", None), _Loader):  # Else a load began meanwhile.
                return module
        # Our own module, not yet imported; or a name that just now means another model's.
        with self._shown():
            return builtins.__import__(name, globals, locals, fromlist, level)
