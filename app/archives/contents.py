"""Which files go into an archive, and under what names."""

import glob
import itertools
import json
import os
from collections.abc import Iterator
from datetime import datetime
from pathlib import Path, PurePosixPath

import ts
from app.archives import folders, formats
from app.archives.manifest import (
    FILE_FIELDS,
    MANIFEST_FOLDER,
    MANIFEST_PATH,
    file_inside,
    read_manifest,
    read_yaml,
)
from app.archives.model_config import parse_model_config
from app.archives.private import PrivateFiles
from workers.placement.source import Script

Entries = dict[PurePosixPath, Path | bytes]

_BUILT_INS = Path(ts.__file__).parent / "torch_handler"
_CACHES = {"__pycache__", "__MACOSX", ".DS_Store", ".pytest_cache", ".ruff_cache", ".mypy_cache"}
_NAME_IT = "to pack it, name it in --extra-files"
_ARCHIVER_VERSION = "0.12.0"  # The format that we write; TorchServe warns about a manifest without it.

# TorchServe calls whatever follows the colon as a function, and otherwise wants a module with one class.
_ENTRY_MODULE = '''"""Written by `relight pack`, so that any server finds the chosen class."""

import {module} as _module


class {name}(_module.{name}):
    pass
'''


class PackError(Exception):
    """The message names the cause and the remedy."""


class Contents:
    def __init__(self, name: str, version: str, destination: Path, *, keep_folders: bool) -> None:
        self._model = {"modelName": name, "modelVersion": version}
        self._destination = destination.resolve()
        self._keep_folders = keep_folders
        self._base = Path.cwd()  # What kept folders are relative to.
        self._entries: Entries = {}
        self._scripts: list[Path] = []  # Their imports are followed.
        self._private = PrivateFiles(os.environ)
        self._skipped: dict[Path, str] = {}  # With the reason.
        self.warnings: list[str] = []

    @property
    def left_out(self) -> dict[Path, str]:
        """What was found and not packed, with the reason."""
        packed = {Path(os.path.abspath(each)) for each in self._entries.values() if isinstance(each, Path)}
        return {path: reason for path, reason in self._skipped.items() if path not in packed}

    def add_folder(self, folder: Path) -> None:
        """All that `serve` would find there, but for what belongs to the author's tools or to a server."""
        folder = Path(os.path.abspath(folder))
        fields = read_manifest(folder).fields or folders.describe_folder(folder)
        if not fields and "handler" not in self._model:
            lack = f"{folder} has no {folders.HANDLER}, and no other file with a `predict` function"
            raise PackError(formats.explain(folder, folder.name) or lack)
        self._model = fields | self._model
        self._base, self._keep_folders = folder, True
        named = {path for script in folder.glob("*.py") for path in folders.needs_of(script).named}
        if folder / "config.toml" not in named:  # If the code reads it, its contents say whose it is.
            self._private.add(folder / "config.toml")
        for path in sorted(folder.iterdir()):
            if path.name != MANIFEST_FOLDER:
                self._add_found(path, folder, skip_archives=True)
        self._scripts += [each for each in folders.scripts_of(folder, fields) if each.parent == folder]

    def add_script(self, handler: str) -> None:
        """A handler's file, with what `serve` would give it from its folder."""
        self.add_handler(handler)
        if not self._scripts:
            return
        self._keep_folders = True
        if (config := self._base / folders.CONFIG).is_file() and "configFile" not in self._model:
            self._add_found(config, self._base)
            self._model["configFile"] = config.name
        for path in folders.needs_of(self._scripts[0]).named:
            self._add_found(path, self._base)

    def add_handler(self, handler: str) -> None:
        module, _, entry = handler.partition(":")
        if module.isidentifier() and not entry and (_BUILT_INS / f"{module}.py").is_file():
            self._model["handler"] = module
            return
        script = Path(f"{module.removesuffix('.py')}.py")
        if not script.is_file():
            absent = f"The handler {handler!r} is not a built-in one, and {script} does not exist"
            raise PackError((os.path.isfile(handler) and formats.explain(Path(handler), handler)) or absent)
        self._add(script.name, script)
        self._scripts.insert(0, Path(os.path.abspath(script)))
        self._base = self._scripts[0].parent
        if not entry:
            self._model["handler"] = Path(module).name
        elif not _is_class(script, entry):
            self._model["handler"] = f"{script.stem}:{entry}"
        elif script.stem.isidentifier():
            self._model["handler"] = wrapper = f"{script.stem}_entry.py"
            self._add(wrapper, _ENTRY_MODULE.format(module=script.stem, name=entry).encode())
        else:
            raise PackError(f"To choose a class, rename {script.name} to something that Python can import")

    def add_named(self, field: str, path: Path | None) -> None:
        """A file that the manifest names. These always land at the top."""
        if path is not None:
            self._add(path.name, path)
            self._model[field] = path.name
            self._scripts += [Path(os.path.abspath(path))] if field == "modelFile" else []

    def add_extra(self, pattern: str) -> None:
        """A path is packed whatever it is. What a folder holds, or a glob matches, is not named."""
        if not pattern:
            return
        pattern = pattern if os.path.lexists(pattern) else os.path.expanduser(pattern)
        is_named = os.path.lexists(pattern)
        if not (matches := [pattern] if is_named else sorted(glob.glob(pattern, recursive=True))):
            raise PackError(f"--extra-files: nothing matches {pattern!r}")
        fixed = itertools.takewhile(lambda part: is_named or glob.escape(part) == part, Path(pattern).parts)
        top = Path(os.path.abspath(Path(*fixed)))
        for path in (Path(os.path.abspath(match)) for match in matches):
            if not self._is_noise(path) and self._is_wanted(path, top):
                for name, file in self._walk(self._place_of(path), path):
                    self._add(name, file)

    def finish(self, runtime: str) -> Entries:
        for script in self._scripts:
            self._add_needs(script)
        for field in FILE_FIELDS:
            if file := self._model.get(field):
                self._require(str(file), f"the manifest's {field}")
        weights = self._entries.get(PurePosixPath(self._model.get("serializedFile") or ""))
        if isinstance(weights, Path) and formats.LFS_POINTER.fits(weights):
            raise PackError(formats.LFS_POINTER.explain(str(weights)))
        if isinstance(config := self._entries.get(PurePosixPath(self._model.get("configFile") or "")), Path):
            self._add_config(config)
        manifest = {
            "createdOn": datetime.now().strftime("%d/%m/%Y %H:%M:%S"),
            "runtime": runtime,
            "model": self._model,
            "archiverVersion": _ARCHIVER_VERSION,
        }
        self._add(MANIFEST_PATH, json.dumps(manifest, indent=2).encode())
        for name, source in self._entries.items():
            if clash := next((folder for folder in name.parents if folder in self._entries), None):
                raise PackError(f"{_origin(source)} needs a folder {clash}, but that is a file's name")
        return self._entries

    def _add_needs(self, script: Path) -> None:
        """Its imports are added. A string that is a file's name may be chance, so that gets a warning."""
        needs, folder = folders.needs_of(script), script.parent
        for module in needs.modules:
            self._add_found(module, folder)
        for path, reason in self.left_out.items():
            if path == script or path in needs.modules:
                raise PackError(f"The model needs {path.name}, which is {reason}; {_NAME_IT}")
        config = [] if "configFile" in self._model else [folder / folders.CONFIG]
        packed = {part for name in self._entries for part in name.parts}
        for path in needs.named + config:
            if path.name not in packed and path.is_file() and self._is_wanted(path, folder):
                flag = "--config-file" if path.name == folders.CONFIG else "--extra-files"
                self.warnings.append(f"{script.name} may need {path.name}, which is not packed; see {flag}")

    def _add_config(self, file: Path) -> None:
        """Refuse what would fail to load, and bring the warm-up samples along."""
        config, mistakes, warnings = parse_model_config(read_yaml(file), self._scripts)
        if mistakes:
            raise PackError(f"{file}: {'; '.join(mistake.text for mistake in mistakes)}")
        self.warnings += [f"{file}: {warning}" for warning in warnings]
        for name in config.warmup or ():
            if (sample := file_inside(self._base, str(name))).is_file():
                self._add_found(sample, self._base)
            self._require(str(name), "a warmup sample")

    def _require(self, name: str, role: str) -> None:
        wanted = PurePosixPath(name)
        if not (wanted.is_absolute() or any(entry.is_relative_to(wanted) for entry in self._entries)):
            raise PackError(f"{name} is {role}, but would not be in the archive; {_NAME_IT}")

    def _add_found(self, path: Path, folder: Path, *, skip_archives: bool = False) -> None:
        """Something in `folder` that no flag names. A file that a flag has put under the same name stays."""
        if self._is_wanted(path, folder, skip_archives):
            for name, file in self._walk(PurePosixPath(path.relative_to(folder)), path, skip_archives):
                if name not in self._entries:
                    self._add(name, file)

    def _is_wanted(self, path: Path, top: Path, skip_archives: bool = False) -> bool:
        """The one filter. It judges each step of the way down from `top`, and notes what it leaves out."""
        for step in reversed([each for each in (path, *path.parents) if top in each.parents]):
            if self._is_noise(step):
                return False
            is_archive = skip_archives and self._is_archive(step)
            if reason := "an archive" if is_archive else self._private.why(step):
                self._skipped[step] = reason
                return False
        return True

    def _is_archive(self, path: Path) -> bool:
        return path.suffix == ".mar" or folders.is_archive_of(path, self._model["modelName"])

    def _is_noise(self, path: Path) -> bool:
        """Not worth a mention: a tool's cache, or the archive that is being replaced."""
        return path.name in _CACHES or Path(os.path.realpath(path)) == self._destination

    def _place_of(self, path: Path) -> PurePosixPath:
        if self._keep_folders:
            return PurePosixPath(
                path.relative_to(self._base) if path.is_relative_to(self._base) else path.name
            )
        return PurePosixPath("" if path.is_dir() else path.name)  # A folder gives its contents.

    def _walk(
        self, place: PurePosixPath, path: Path, skip_archives: bool = False
    ) -> Iterator[tuple[PurePosixPath, Path]]:
        """Links are followed, since a Hugging Face cache holds nothing else."""
        if not path.is_dir():
            yield place, path
            return
        if path.is_symlink() and any(path.samefile(parent) for parent in path.parents):
            raise PackError(f"{path} is a link to a folder that contains it")
        for child in sorted(path.iterdir()):
            if self._is_wanted(child, path, skip_archives):
                yield from self._walk(place / child.name, child, skip_archives)

    def _add(self, name: str | PurePosixPath, source: Path | bytes) -> None:
        if isinstance(source, Path) and not source.is_file():
            raise PackError(f"{source} is not a file" if source.exists() else f"{source} does not exist")
        if isinstance(source, Path) and source.resolve().is_relative_to(self._destination):
            raise PackError(
                f"Writing {self._destination} would destroy {source}; choose another --export-path"
            )
        earlier = self._entries.setdefault(PurePosixPath(name), source)
        same = isinstance(earlier, Path) and isinstance(source, Path) and earlier.samefile(source)
        if earlier is not source and not same:
            remedy = "rename one" if self._keep_folders else "rename one, or use --keep-folders"
            raise PackError(f"{_origin(earlier)} and {_origin(source)} would both be {name}; {remedy}")


def _origin(source: Path | bytes) -> str:
    return str(source) if isinstance(source, Path) else "a file that pack writes"


def _is_class(script: Path, name: str) -> bool:
    if (source := Script(script)).error:
        raise PackError(f"{script} is not valid Python: {source.error}")
    if name in (defined := source.definitions()):
        return defined[name]
    if source.mentions(name):  # It is imported, assigned or under an `if`, so only its spelling tells.
        return name[0].isupper()
    raise PackError(f"{script} has no class or function {name!r}; it has {', '.join(defined) or 'none'}")
