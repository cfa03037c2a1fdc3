"""The files beside a handler that it needs, found by reading its source. Nothing is imported."""

import ast
import contextlib
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path, PurePath
from typing import NamedTuple

from workers.handling.modules import own_module_file
from workers.placement.scan import IMPORTERS

MAX_PATH_CHARS = 255  # A longer string is not taken for a file's name.
_IMPORTS_BY_NAME = re.compile("|".join(name.rpartition(".")[2] for name in IMPORTERS).encode())


class Needs(NamedTuple):
    modules: list[Path]  # The modules and whole packages that it imports.
    named: list[Path]  # The other files and folders whose names it holds as strings.


def needs_of(script: Path) -> Needs:
    """Follows imports through the script's folder, wherever in a file they stand."""
    folder = script.parent
    modules, named = {script: None}, dict[Path, None]()
    pending = [script]
    while pending:
        source = b""
        with contextlib.suppress(OSError):  # The load will report it.
            source = pending.pop().read_bytes()
        for name in imported_by(source):
            found = own_module_file(folder, name)
            module = found.parent if found and found.name == "__init__.py" else found
            sources = (
                [*module.rglob("*.py"), *module.glob("*.so")] if module and module.is_dir() else [module]
            )
            if module and sources and module not in modules:  # A folder of data may share a library's name.
                modules[module] = None
                pending += [file for file in sources if file and file.suffix == ".py"]
        named |= dict.fromkeys(_files_named(source, folder))
    return Needs(list(modules)[1:], [path for path in named if path not in modules])


def words_in(scripts: Iterable[Path]) -> set[str]:
    """The strings, attributes, parameters and fields in these and their imports: whatever may read a key."""
    paths = {path for script in scripts for path in (script, *needs_of(script).modules)}
    words = set()
    for file in (file for path in paths for file in (path.rglob("*.py") if path.is_dir() else [path])):
        with contextlib.suppress(OSError):
            for node in _nodes(file.read_bytes()):
                match node:
                    case ast.Constant(str(word)) | ast.Attribute(attr=word) | ast.arg(word):
                        words.add(word)
                    case ast.AnnAssign(ast.Name(word)):
                        words.add(word)
    return words


def imported_by(source: bytes) -> Iterator[str]:
    """The top-level modules that this imports. A string counts only where modules are imported by name."""
    by_name = _IMPORTS_BY_NAME.search(source)
    for node in _nodes(source):
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            yield node.module.partition(".")[0]
        elif by_name and (name := _text_of(node).partition(".")[0]).isidentifier():
            yield name


def _files_named(source: bytes, folder: Path) -> Iterator[Path]:
    for node in _nodes(source):
        # An f-string leaves a slash before the name, as in f"{model_dir}/labels.txt".
        path = PurePath(_text_of(node).lstrip("/"))
        if path.parts and ".." not in path.parts and os.path.exists(folder / path):
            yield folder / path


def _nodes(source: bytes) -> Iterator[ast.AST]:
    with contextlib.suppress(SyntaxError, ValueError, RecursionError, MemoryError):  # The load reports it.
        yield from ast.walk(ast.parse(source))


def _text_of(node: ast.AST) -> str:
    is_text = isinstance(node, ast.Constant) and isinstance(node.value, str)
    return text if is_text and len(text := getattr(node, "value", "")) <= MAX_PATH_CHARS else ""
