"""`relight pack`: torch-model-archiver's flags, and archives that TorchServe loads too."""

import enum
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from app.archives.contents import Contents, PackError
from app.archives.manifest import check_runtime, read_yaml
from app.archives.model_config import parse_model_config
from app.archives.write import Format, destination_for, write_archive
from app.registry.limits import check_name, check_version
from workers.errors import ServingError


class Runtime(enum.StrEnum):
    python = "python"
    python3 = "python3"
    LSP = "LSP"  # Accepted here only to be refused by name.


def pack(
    model_name: Annotated[str, Option(help="The model's name, and the archive's.")],
    handler: Annotated[str, Option(help="A built-in's name, FILE.py, FILE.py:function or FILE.py:Class.")],
    version: Annotated[str, Option("--version", "-v", help="The model's version.")],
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
    force: Annotated[bool, Option("--force", "-f", help="Replace an archive of the same name.")] = False,
) -> None:
    """Pack a model into an archive."""
    try:
        check_name(model_name)
        check_version(version)
        check_runtime(runtime)
        for warning in parse_model_config(read_yaml(config_file))[1] if config_file else []:
            typer.echo(f"Warning: {config_file}: {warning}", err=True)
        destination = destination_for(model_name, export_path, archive_format, force=force)
        contents = Contents(model_name, version, destination, keep_folders=keep_folders)
        contents.add_handler(handler)
        contents.add_named("serializedFile", serialized_file)
        contents.add_named("modelFile", model_file)
        contents.add_named("requirementsFile", requirements_file)
        contents.add_named("configFile", config_file)
        for pattern in ",".join(extra_files or []).split(","):
            contents.add_extra(pattern.strip())
        write_archive(contents.finish(runtime), destination, archive_format)
    except (PackError, ServingError, OSError) as error:
        typer.echo(f"Error: {error}", err=True)
        raise typer.Exit(1) from None
    typer.echo(destination)
