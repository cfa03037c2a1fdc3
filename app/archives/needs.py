"""The files beside a handler that it needs, found by reading its source. Nothing is imported."""

import os
from pathlib import Path, PurePath
from typing import NamedTuple

from workers.handling.modules import own_module_file
from workers.placement.source import Script

MAX_PATH_CHARS = 255  # A longer string is not taken for a file's name.


class Needs(NamedTuple):
    scripts: list[Path]  # The script itself, and every Python file of `modules`.
    modules: list[Path]  # The modules and whole packages that it imports.
    named: list[Path]  # The other files and folders whose names it holds as strings.


def needs_of(script: Path, folder: Path | None = None) -> Needs:
    """Follows imports through `folder`, or else the script's own, wherever in a file they stand."""
    folder = folder or script.parent
    modules, named = {script: None}, dict[Path, None]()
    scripts = [script]
    for file in scripts:  # The list grows as imports are found.
        source = Script(file)
        for name in source.top_level_imports():
            found = own_module_file(folder, name)
            module = found.parent if found and found.name == "__init__.py" else found
            sources = (
                [*module.rglob("*.py"), *module.glob("*.so")] if module and module.is_dir() else [module]
            )
            if module and sources and module not in modules:  # A folder of data may share a library's name.
                modules[module] = None
                scripts += [each for each in sources if each and each.suffix == ".py"]
        named |= dict.fromkeys(_files_named(source, folder))
    return Needs(scripts, list(modules)[1:], [path for path in named if path not in modules])


def _files_named(script: Script, folder: Path) -> list[Path]:
    # An f-string leaves a slash before the name, as in f"{model_dir}/labels.txt".
    paths = (PurePath(text.lstrip("/")) for text in script.strings() if len(text) <= MAX_PATH_CHARS)
    inside = (folder / path for path in paths if path.parts and ".." not in path.parts)
    return list(filter(os.path.exists, inside))
