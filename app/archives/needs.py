"""The files beside a handler that it needs, found by reading its source. Nothing is imported."""

import os
from collections.abc import Iterable
from pathlib import Path, PurePath
from typing import NamedTuple

from workers.handling.modules import own_module_file
from workers.placement.source import Script

MAX_PATH_CHARS = 255  # A longer string is not taken for a file's name.


class Needs(NamedTuple):
    modules: list[Path]  # The modules and whole packages that it imports.
    named: list[Path]  # The other files and folders whose names it holds as strings.


def needs_of(script: Path) -> Needs:
    """Follows imports through the script's folder, wherever in a file they stand."""
    folder = script.parent
    modules, named = {script: None}, dict[Path, None]()
    pending = [script]
    while pending:
        source = Script(pending.pop())
        for name in source.top_level_imports():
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
    """Whatever may read a key, in these scripts and their imports."""
    paths = {path for script in scripts for path in (script, *needs_of(script).modules)}
    files = (file for path in paths for file in (path.rglob("*.py") if path.is_dir() else [path]))
    return {word for file in files for word in Script(file).words()}


def _files_named(script: Script, folder: Path) -> list[Path]:
    # An f-string leaves a slash before the name, as in f"{model_dir}/labels.txt".
    paths = (PurePath(text.lstrip("/")) for text in script.strings() if len(text) <= MAX_PATH_CHARS)
    inside = (folder / path for path in paths if path.parts and ".." not in path.parts)
    return list(filter(os.path.exists, inside))
