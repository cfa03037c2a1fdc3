"""Read a handler's source, without running it, for the facts that placement needs."""

import ast
import hashlib
import importlib.util
import os
import pkgutil
import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from importlib.machinery import PathFinder
from pathlib import Path

from workers.handling.entry import handler_module
from workers.handling.modules import is_private, own_module_file
from workers.spec import ModelSpec

MAX_SOURCE_BYTES = 8 * 2**20  # Past this much code we stop reading, and the model gets a process.

_BRINGS_TORCH = ("torch", "transformers", "timm", "diffusers", "sentence_transformers", "ts.torch_handler")
_SERVING = {"handle", "predict", "preprocess", "inference", "postprocess", "get_insights", "forward"}
_LOADING = {"initialize", "__init__"}
_BUILT_INS = ("open", "__import__", "eval", "exec", "input", "breakpoint")
_WRITING_METHOD = re.compile(r"\.(__(set|del)attr__|__dict__\.(update|setdefault|pop|clear|__setitem__))$")
IMPORT_CLASS = "ts.handler_utils.utils.import_class"
IMPORTERS = ("__import__", "importlib.import_module", IMPORT_CLASS)


@dataclass(frozen=True)
class Use:
    """One mention of something imported or built in, such as `os.environ.update` or `open`."""

    name: str  # In full, whatever it was imported as.
    where: str  # "file:line"
    written: bool  # Assigned to or deleted: itself, by subscript, or through `setattr` and the like.
    call: ast.Call | None
    while_serving: bool  # In a function that a request can reach, not only a load.

    @property
    def imported(self) -> str:
        """The module that this call imports, if it is one of IMPORTERS and one string names it in full."""
        match self.call:
            case ast.Call(args=[ast.Constant(str(name))], keywords=[]) if self.name in IMPORTERS:
                return name.rpartition(".")[0] if self.name == IMPORT_CLASS else name
        return ""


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
    if handler.startswith("workers.hub."):  # Ours, like a built-in, and it keeps no state in its modules.
        source.own_handler, source.imports = True, {handler, "transformers"}

    model_file = ((spec.manifest or {}).get("model") or {}).get("modelFile") or ""
    pending = [handler, Path(model_file).stem]
    trees: dict[Path, ast.Module] = {}
    places: dict[str, str] = {}
    digest, budget = hashlib.sha256(), MAX_SOURCE_BYTES
    while pending:
        name = pending.pop()
        top = name.partition(".")[0]
        if top in modules and top not in private and top not in source.shadowing:
            source.shadowing.append(top)
        file = own_module_file(root, name) if top in modules | private else None
        if file is None or file in trees or file.is_dir():
            continue
        budget -= file.stat().st_size
        if file.suffix != ".py" or budget < 0:
            source.unreadable.append(file.name)
            continue
        digest.update(text := file.read_bytes())
        trees[file] = tree = _parse(text)
        imported = dict(_imports(tree, name if file.name == "__init__.py" else name.rpartition(".")[0]))
        source.imports |= imported.keys()
        places |= {module: f"{file.relative_to(root)}:{line}" for module, line in imported.items()}
        # A string that names an own module is likely on its way to importlib.
        strings = {node.value for node in ast.walk(tree) if isinstance(node, ast.Constant)}
        named = {module for module in private if module in strings}
        if file.name == "__init__.py":  # `import *` runs the submodules that `__all__` lists.
            named |= {f"{name}.{module}" for module in _modules_in(file.parent) if module in strings}
        pending += sorted(imported.keys() | named)

    serving = _serving_functions(list(trees.values()), spec.handler.partition(":")[2])
    for file, tree in trees.items():
        source.uses += _uses(tree, os.fspath(file.relative_to(root)), serving)
    source.libraries = {  # An optional one that is absent does no harm.
        module: where for module, where in places.items() if module not in private and is_installed(module)
    }
    source.files, source.digest = list(trees), digest.hexdigest()
    return source


def _modules_in(folder: Path) -> set[str]:
    return {module.name for module in pkgutil.iter_modules([os.fspath(folder)])}


def _is_taken(name: str) -> bool:
    """Whether the server or a library could mean something else by this name."""
    if name in sys.stdlib_module_names or name in ("app", "relight", "workers", "ts"):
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


def _parse(text: bytes) -> ast.Module:
    try:
        return ast.parse(text)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return ast.Module([], [])  # The load will report it, with its line.


def _imports(tree: ast.Module, package: str) -> Iterator[tuple[str, int]]:
    """Every module that its statements and calls may import, parents included, with the line."""
    by_name = {use.call: use.imported for use in _uses(tree, "", set()) if use.imported}
    for node in _walk(tree):
        if isinstance(node, ast.Call) and node in by_name:
            paths = [by_name[node].split(".")]
        elif isinstance(node, ast.Import):
            paths = [alias.name.split(".") for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            base = package.rsplit(".", node.level - 1)[0].split(".") if node.level else []
            base += node.module.split(".") if node.module else []
            paths = [[*base, alias.name] for alias in node.names]
        else:
            continue
        yield from ((".".join(path[: end + 1]), node.lineno) for path in paths for end in range(len(path)))


def _walk(tree: ast.AST) -> Iterator[ast.AST]:
    """Every node that a server can run."""
    pending = [tree]
    while pending:
        yield (node := pending.pop())
        pending += (
            node.orelse if isinstance(node, ast.If) and _never_runs(node.test) else ast.iter_child_nodes(node)
        )


def _serving_functions(trees: list[ast.Module], entry: str) -> set[str]:
    """Names of the functions that a request can reach, going by names alone."""
    mentions: dict[str, set[str]] = {}
    for function in (node for tree in trees for node in ast.walk(tree)):
        if isinstance(function, ast.FunctionDef | ast.AsyncFunctionDef):
            names = (getattr(node, "id", None) or getattr(node, "attr", "") for node in ast.walk(function))
            mentions.setdefault(function.name, set()).update(names)
    reached: set[str] = set()
    pending = {*_SERVING, "__call__", entry}
    while pending:
        reached |= pending
        pending = {name for caller in pending for name in mentions.get(caller, ())} - reached - _LOADING
    return reached


def _uses(tree: ast.Module, file: str, serving: set[str]) -> list[Use]:
    aliases = {name: name for name in _BUILT_INS}
    uses = []
    # A name that the file binds, such as an argument called `input`, is not the built-in.
    for node in ast.walk(tree):
        if isinstance(node, ast.arg) or (isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)):
            aliases.pop(node.arg if isinstance(node, ast.arg) else node.id, None)
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            for alias in node.names:
                top = alias.name.partition(".")[0]
                aliases[alias.asname or top] = alias.name if alias.asname else top
        elif isinstance(node, ast.ImportFrom) and not node.level:
            aliases |= {alias.asname or alias.name: f"{node.module}.{alias.name}" for alias in node.names}
            if node.names[0].name == "*":
                uses.append(Use(f"{node.module}.*", f"{file}:{node.lineno}", False, None, False))
        elif isinstance(node, ast.Assign) and isinstance(other_name := node.targets[0], ast.Name):
            name = _full_name(node.value, aliases)
            if name:  # As in `env = os.environ`.
                aliases.setdefault(other_name.id, name)

    stack: list[tuple[ast.AST, ast.AST, bool]] = [(tree, tree, False)]
    while stack:
        node, parent, while_serving = stack.pop()
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            while_serving = while_serving or node.name in serving
        if isinstance(node, ast.If) and _never_runs(node.test):
            stack += [(child, node, while_serving) for child in node.orelse]
        elif isinstance(node, ast.Name | ast.Attribute) and (name := _full_name(node, aliases)):
            target = parent if isinstance(parent, ast.Subscript) and parent.value is node else node
            # As in `except ImportError: torch = None`.
            rebinding = isinstance(target, ast.Name) and not isinstance(parent, ast.AugAssign)
            written = not rebinding and not isinstance(target.ctx, ast.Load)
            written |= _is_patched(node, parent) or bool(_WRITING_METHOD.search(name))
            if rebinding and not isinstance(target.ctx, ast.Load):
                continue
            call = parent if isinstance(parent, ast.Call) and parent.func is node else None
            uses.append(Use(name, f"{file}:{node.lineno}", written, call, while_serving))
        else:
            stack += [(child, node, while_serving) for child in reversed(list(ast.iter_child_nodes(node)))]
    return uses


def _is_patched(node: ast.expr, parent: ast.AST) -> bool:
    match parent:
        case ast.Call(ast.Name("setattr" | "delattr" | "vars"), [first, *_]):
            return first is node
    return False


def _never_runs(test: ast.expr) -> bool:
    """A server never runs what a script keeps for the command line, or for a type checker."""
    match test:
        case ast.Compare(ast.Name("__name__"), [ast.Eq()], [ast.Constant("__main__")]):
            return True
        case ast.Name("TYPE_CHECKING") | ast.Attribute(attr="TYPE_CHECKING"):
            return True
    return False


def _full_name(node: ast.expr, aliases: dict[str, str]) -> str:
    attributes: list[str] = []
    while isinstance(node, ast.Attribute):
        attributes.insert(0, node.attr)
        node = node.value
    owner = aliases.get(node.id) if isinstance(node, ast.Name) else None
    return ".".join([owner, *attributes]) if owner else ""
