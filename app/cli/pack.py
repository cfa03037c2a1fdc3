"""`relight pack`: an archive from a folder, a handler's file, or torch-model-archiver's flags."""

import enum
import os
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from app.archives.contents import Contents, PackError
from app.archives.manifest import Manifest, check_runtime, read_manifest
from app.archives.write import Format, destination_for, write_archive
from app.cli.output.terminal import fail, warn
from app.config.settings import ModelSettings
from app.registry.limits import check_name, check_version
from app.sources.opener import fallback_name, legal_name
from workers.errors import ServingError


class Runtime(enum.StrEnum):
    python = "python"
    python3 = "python3"
    LSP = "LSP"  # Accepted here only to be refused by name.


def pack(
    target: Annotated[
        str | None, Argument(help="A model's folder, or a handler's file.", metavar="[TARGET]")
    ] = None,
    model_name: Annotated[
        str | None, Option(help="The model's name, and the archive's. By default, the target's.")
    ] = None,
    handler: Annotated[
        str | None, Option(help="A built-in's name, FILE.py, FILE.py:function or FILE.py:Class.")
    ] = None,
    version: Annotated[
        str | None, Option("--version", "-v", help="The model's version. With a target, 1.0 by default.")
    ] = None,
    serialized_file: Annotated[Path | None, Option(help="Weights: a state dict, or a whole model.")] = None,
    model_file: Annotated[Path | None, Option(help="The Python file that defines an eager model.")] = None,
    extra_files: Annotated[
        list[str] | None, Option(help="Files, folders and globs, separated by commas.")
    ] = None,
    requirements_file: Annotated[
        Path | None, Option("--requirements-file", "-r", help="The model's own requirements.txt.")
    ] = None,
    config_file: Annotated[Path | None, Option("--config-file", "-c", help="A model-config.yaml.")] = None,
    runtime: Annotated[Runtime, Option(metavar="python|python3", help="Goes into the manifest.")] = (
        Runtime.python
    ),
    export_path: Annotated[Path, Option(help="The folder to write to.")] = Path(),
    archive_format: Annotated[Format, Option(help="default and zip-store write a .mar.")] = Format.default,
    keep_folders: Annotated[
        bool, Option("--keep-folders", help="Keep extra files where they are relative to the handler.")
    ] = False,
    force: Annotated[bool, Option("--force", "-f", help="Replace NAME.mar, whatever it holds.")] = False,
) -> None:
    """Pack a model into an archive."""
    if target is None and not (model_name and handler and version):
        fail("Give a folder or a handler's file, or else --model-name, --handler and --version", 2)
    is_folder = target is not None and os.path.isdir(target)
    if target is not None and not is_folder and handler:
        fail(f"{target} is not a folder, so it is the handler, and takes no --handler", 2)
    try:
        own = read_manifest(Path(target)) if target and is_folder else Manifest()
        model_name = model_name or own.name or _name_of(target or "", is_folder)
        version = version or own.version or "1.0"
        check_name(model_name)
        check_version(version)
        check_runtime(runtime)
        destination = destination_for(model_name, version, export_path, archive_format, force=force)
        contents = Contents(model_name, version, destination, keep_folders=keep_folders)
        if handler:
            contents.add_handler(handler)
        contents.add_named("serializedFile", serialized_file)
        contents.add_named("modelFile", model_file)
        contents.add_named("requirementsFile", requirements_file)
        contents.add_named("configFile", config_file)
        if target and is_folder:
            contents.add_folder(Path(target))
        elif target:
            contents.add_script(target)
        for pattern in ",".join(extra_files or []).split(","):
            contents.add_extra(pattern.strip())
        entries = contents.finish(runtime)
        for warning in contents.warnings:
            warn(warning)
        if left_out := contents.left_out:
            typer.echo("Left out; to pack a file, name it in --extra-files:", err=True)
            for path, reason in sorted(left_out.items()):
                typer.echo(f"  {os.path.relpath(path)} ({reason})", err=True)
        write_archive(entries, destination, archive_format)
    except (PackError, ServingError, OSError) as error:
        fail(error)
    typer.echo(destination)


def _name_of(target: str, is_folder: bool) -> str:
    """The name that `serve` gives it."""
    path = os.path.abspath(target)
    return legal_name(fallback_name(ModelSettings(url=path) if is_folder else ModelSettings(handler=path)))
