"""The facts about a model's code that placement needs, gathered from all the modules that it imports."""

import hashlib
import importlib.util
import os
import pkgutil
import sys
from dataclasses import dataclass, field
from importlib.machinery import PathFinder
from pathlib import Path

from workers.handling.discovery import handler_module
from workers.handling.modules import is_private, own_module_file
from workers.placement.source import Script, Use, serving_functions
from workers.spec import ModelSpec

MAX_SOURCE_BYTES = 8 * 2**20  # Past this much code we stop reading, and the model gets a process.

_BRINGS_TORCH = ("torch", "transformers", "timm", "diffusers", "sentence_transformers", "ts.torch_handler")
_OUR_PACKAGES = ("app", "relight", "workers", "ts")


@dataclass
class ScannedCode:
    names: frozenset[str] = frozenset()  # The archive's top-level modules that can be made private.
    shadowing: list[str] = field(default_factory=list)  # Those it imports that are named like the server's.
    unreadable: list[str] = field(default_factory=list)  # Native, or past the limit.
    imports: set[str] = field(default_factory=set)
    libraries: dict[str, str] = field(default_factory=dict)  # Installed ones that it imports, and where.
    uses: list[Use] = field(default_factory=list)
    top_level_files: frozenset[str] = frozenset()
    own_handler: bool = True  # The handler is the archive's or a built-in, not an installed module.
    files: list[Path] = field(default_factory=list)  # Those that were read.
    digest: str = ""

    @property
    def uses_torch(self) -> bool:
        return any(name.startswith(_BRINGS_TORCH) for name in self.imports)


def read_source(spec: ModelSpec) -> ScannedCode:
    """Follows imports from the handler and the model file, so stray scripts beside them do not count."""
    root, handler = spec.model_dir, handler_module(spec)
    entries = frozenset(os.listdir(root))
    modules = _modules_in(root)
    folders = {entry for entry in entries if entry.isidentifier() and (root / entry).is_dir()}
    private = frozenset(name for name in modules | folders if not _is_taken(name))
    source = ScannedCode(names=private, top_level_files=entries, imports={handler})
    source.own_handler = handler.startswith("ts.") or handler.partition(".")[0] in modules | private
    if handler.startswith("workers.hub."):  # It is ours, and its modules keep no state.
        source.own_handler, source.imports = True, {handler, "transformers"}

    model_file = ((spec.manifest or {}).get("model") or {}).get("modelFile") or ""
    pending = [handler, Path(model_file).stem]
    scripts: dict[Path, Script] = {}
    places: dict[str, str] = {}
    digest, budget = hashlib.sha256(), MAX_SOURCE_BYTES
    while pending:
        name = pending.pop()
        top = name.partition(".")[0]
        # A folder with no __init__.py loses to an installed library, but should not lose to our packages.
        is_own = top in modules or top in private or (top in _OUR_PACKAGES and name != top)
        file = own_module_file(root, name) if is_own else None
        if (file or top in modules) and top not in private and top not in source.shadowing:
            source.shadowing.append(top)
        if file is None or file in scripts or file.is_dir():
            continue
        budget -= file.stat().st_size
        if file.suffix != ".py" or budget < 0:
            source.unreadable.append(file.name)
            continue
        scripts[file] = script = Script(file)
        digest.update(script.text)
        imported = script.imports(name if file.name == "__init__.py" else name.rpartition(".")[0])
        source.imports |= imported.keys()
        places |= {module: f"{file.relative_to(root)}:{line}" for module, line in imported.items()}
        # A string that names an own module is likely on its way to importlib.
        named = (strings := set(script.strings())) & private
        if file.name == "__init__.py":  # `import *` runs the submodules that `__all__` lists.
            named |= {f"{name}.{module}" for module in _modules_in(file.parent) & strings}
        pending += sorted(imported.keys() | named)

    serving = serving_functions(list(scripts.values()), spec.handler.partition(":")[2])
    for file, script in scripts.items():
        source.uses += script.uses(os.fspath(file.relative_to(root)), serving)
    source.libraries = {  # An optional one that is absent does no harm.
        module: where for module, where in places.items() if module not in private and is_installed(module)
    }
    source.files, source.digest = list(scripts), digest.hexdigest()
    return source


def _modules_in(folder: Path) -> set[str]:
    return {module.name for module in pkgutil.iter_modules([os.fspath(folder)])}


def _is_taken(name: str) -> bool:
    """Whether the server or a library could mean something else by this name."""
    if name in sys.stdlib_module_names or name in _OUR_PACKAGES:
        return True
    # Another model's modules are in `sys.modules` while it loads, and they are no clash.
    module = sys.modules.get(name)
    if module is not None and not is_private(module):
        return True
    installed = [path for path in sys.path if Path(path).name in ("site-packages", "dist-packages")]
    spec = PathFinder.find_spec(name, installed)
    return spec is not None and spec.origin is not None


def is_installed(name: str) -> bool:
    """Whether it is a top-level module that can be imported."""
    # Asking setuptools' import hook for pip breaks setuptools, which torch.compile needs.
    find_spec = PathFinder.find_spec if name == "pip" else importlib.util.find_spec
    return name.isidentifier() and (name in sys.modules or find_spec(name) is not None)
