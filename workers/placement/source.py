"""The one reader of a handler's source. It runs none of it, so any thread of the server may use it."""

import ast
import contextlib
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

IMPORT_CLASS = "ts.handler_utils.utils.import_class"
IMPORTERS = ("__import__", "importlib.import_module", IMPORT_CLASS)

_NAMES_AN_IMPORTER = re.compile("|".join(name.rpartition(".")[2] for name in IMPORTERS).encode())
_SERVING = {"handle", "prepare", "predict", "preprocess", "inference", "postprocess", "get_insights"}
_LOADING = {"initialize", "__init__"}
_BUILT_INS = ("open", "__import__", "eval", "exec", "input", "breakpoint")
_WRITING_METHOD = re.compile(r"\.(__(set|del)attr__|__dict__\.(update|setdefault|pop|clear|__setitem__))$")
_WRITES_A_FILE = re.compile(r"save|dump|write|export")
_FUNCTIONS = ast.FunctionDef | ast.AsyncFunctionDef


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


class Script:
    """One Python file. One that cannot be read or parsed counts as empty, since its load will say why."""

    def __init__(self, file: Path) -> None:
        self.text, self.tree, self.error = b"", ast.Module([], []), ""
        try:
            self.text = file.read_bytes()
            self.tree = ast.parse(self.text, file.name)
        except (OSError, SyntaxError, ValueError, RecursionError, MemoryError) as error:
            self.error = str(error)

    def definitions(self) -> dict[str, bool]:
        """Its top-level classes and functions, each with whether it is a class."""
        nodes = (node for node in self.tree.body if isinstance(node, ast.ClassDef | _FUNCTIONS))
        return {node.name: isinstance(node, ast.ClassDef) for node in nodes}

    def defines_handler(self) -> bool:
        return any(map(_is_handler, self.tree.body))

    def mentions(self, name: str) -> bool:
        keys = "id", "name", "asname"
        return any(getattr(node, key, None) == name for node in ast.walk(self.tree) for key in keys)

    def strings(self, *, written_files: bool = True) -> list[str]:
        """Without `written_files`, those in a call such as `torch.save(...)` are left out."""
        nodes = ast.walk(self.tree) if written_files else _walk(self.tree, _unless_writing)
        values = (node.value for node in nodes if isinstance(node, ast.Constant))
        return [value for value in values if isinstance(value, str)]

    def words(self) -> Iterator[str]:
        """Its strings, attributes, parameters and fields: whatever may read a key of a configuration."""
        for node in ast.walk(self.tree):
            match node:
                case ast.Constant(str(word)) | ast.Attribute(attr=word) | ast.arg(word):
                    yield word
                case ast.AnnAssign(ast.Name(word)):
                    yield word

    def imports(self, package: str) -> dict[str, int]:
        """Every module that it may import in a server, parents included, with the line."""
        by_name = {use.call: use.imported for use in self.uses("", set()) if use.imported}
        found: dict[str, int] = {}
        for node in _walk(self.tree, _run_by_a_server):
            for name in [by_name[node]] if node in by_name else _imported_by(node, package):
                path = name.split(".")
                found |= {".".join(path[: end + 1]): getattr(node, "lineno", 0) for end in range(len(path))}
        return found

    def top_level_imports(self) -> list[str]:
        """Wherever they stand in the file. If it imports by name, any of its strings may be one."""
        names = [name for node in ast.walk(self.tree) for name in _imported_by(node, "")]
        names += self.strings() if _NAMES_AN_IMPORTER.search(self.text) else []
        return [top for name in names if (top := name.partition(".")[0]).isidentifier()]

    def uses(self, shown_as: str, serving: set[str]) -> list[Use]:
        """`serving` has the names of the functions that a request can reach."""
        aliases, uses = self._aliases(), []
        for node in ast.walk(self.tree):
            if isinstance(node, ast.ImportFrom) and not node.level and node.names[0].name == "*":
                uses.append(Use(f"{node.module}.*", f"{shown_as}:{node.lineno}", False, None, False))
        stack: list[tuple[ast.AST, ast.AST, bool]] = [(self.tree, self.tree, False)]
        while stack:
            node, parent, while_serving = stack.pop()
            if isinstance(node, _FUNCTIONS):
                while_serving = while_serving or node.name in serving
            if isinstance(node, ast.Name | ast.Attribute) and (name := _full_name(node, aliases)):
                target = parent if isinstance(parent, ast.Subscript) and parent.value is node else node
                stored = not isinstance(target.ctx, ast.Load)
                if stored and isinstance(target, ast.Name) and not isinstance(parent, ast.AugAssign):
                    continue  # It only rebinds the name, as in `except ImportError: torch = None`.
                written = stored or _is_patched(node, parent) or bool(_WRITING_METHOD.search(name))
                call = parent if isinstance(parent, ast.Call) and parent.func is node else None
                uses.append(Use(name, f"{shown_as}:{node.lineno}", written, call, while_serving))
            else:
                stack += [(child, node, while_serving) for child in reversed(_run_by_a_server(node))]
        return uses

    def _aliases(self) -> dict[str, str]:
        """The full name of each imported or built-in thing, by the name that the file gives it."""
        aliases = {name: name for name in _BUILT_INS}
        # A name that the file binds, such as an argument called `input`, is not the built-in.
        for node in ast.walk(self.tree):
            if isinstance(node, ast.arg) or (isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)):
                aliases.pop(node.arg if isinstance(node, ast.arg) else node.id, None)
        for node in ast.walk(self.tree):
            if isinstance(node, ast.Import):
                for alias in node.names:
                    top = alias.name.partition(".")[0]
                    aliases[alias.asname or top] = alias.name if alias.asname else top
            elif isinstance(node, ast.ImportFrom) and not node.level:
                aliases |= {alias.asname or alias.name: f"{node.module}.{alias.name}" for alias in node.names}
            elif isinstance(node, ast.Assign) and isinstance(other_name := node.targets[0], ast.Name):
                name = _full_name(node.value, aliases)
                if name:  # As in `env = os.environ`.
                    aliases.setdefault(other_name.id, name)
        return aliases


def serving_functions(scripts: list[Script], entry: str) -> set[str]:
    """Names of the functions that a request can reach, going by names alone."""
    mentions: dict[str, set[str]] = {}
    for function in (node for script in scripts for node in ast.walk(script.tree)):
        if isinstance(function, _FUNCTIONS):
            names = (getattr(node, "id", None) or getattr(node, "attr", "") for node in ast.walk(function))
            mentions.setdefault(function.name, set()).update(names)
    reached: set[str] = set()
    pending = {*_SERVING, "forward", "__call__", entry}
    while pending:
        reached |= pending
        pending = {name for caller in pending for name in mentions.get(caller, ())} - reached - _LOADING
    return reached


def _is_handler(node: ast.stmt) -> bool:
    if not isinstance(node, ast.ClassDef):
        return getattr(node, "name", "") in ("predict", "handle")
    methods = {getattr(member, "name", "") for member in node.body}
    bases = [text_of(base) for base in node.bases]
    return "handle" in methods or methods >= {"load", "predict"} or any("Handler" in base for base in bases)


def text_of(node: ast.expr) -> str:
    """Empty if it is nested too deeply to write out."""
    with contextlib.suppress(RecursionError):
        return ast.unparse(node)
    return ""


def _imported_by(node: ast.AST, package: str) -> list[str]:
    if isinstance(node, ast.Import):
        return [alias.name for alias in node.names]
    if not isinstance(node, ast.ImportFrom):
        return []
    base = [package.rsplit(".", node.level - 1)[0]] if node.level else []
    base += [node.module] if node.module else []
    return [".".join([*base, alias.name]) for alias in node.names]


def _walk(tree: ast.AST, children: Callable[[ast.AST], Sequence[ast.AST]]) -> Iterator[ast.AST]:
    pending = [tree]
    while pending:
        yield (node := pending.pop())
        pending += children(node)


def _run_by_a_server(node: ast.AST) -> Sequence[ast.AST]:
    """The node's children, less what a script keeps for the command line or for a type checker."""
    match node:
        case ast.If(ast.Compare(ast.Name("__name__"), [ast.Eq()], [ast.Constant("__main__")])):
            return node.orelse
        case ast.If(ast.Name("TYPE_CHECKING") | ast.Attribute(attr="TYPE_CHECKING")):
            return node.orelse
    return list(ast.iter_child_nodes(node))


def _unless_writing(node: ast.AST) -> Sequence[ast.AST]:
    match node:
        case ast.Call(ast.Name(name) | ast.Attribute(attr=name)) if _WRITES_A_FILE.search(name):
            return []
    return list(ast.iter_child_nodes(node))


def _is_patched(node: ast.expr, parent: ast.AST) -> bool:
    match parent:
        case ast.Call(ast.Name("setattr" | "delattr" | "vars"), [first, *_]):
            return first is node
    return False


def _full_name(node: ast.expr, aliases: dict[str, str]) -> str:
    attributes: list[str] = []
    while isinstance(node, ast.Attribute):
        attributes.insert(0, node.attr)
        node = node.value
    owner = aliases.get(node.id) if isinstance(node, ast.Name) else None
    return ".".join([owner, *attributes]) if owner else ""
