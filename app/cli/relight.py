"""The `relight` command. Each subcommand imports the server only when it runs, so that help is instant."""

from typing import Annotated

import typer

from app.cli.bench.command import bench
from app.cli.check.command import check
from app.cli.failures import failures
from app.cli.manage import models, register, rollback, scale, split
from app.cli.pack import pack
from app.cli.replay.command import replay
from app.cli.run import run
from app.cli.serve import serve
from workers import __version__

cli = typer.Typer(
    name="relight",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command in (serve, run, check, bench, models, failures, replay, pack, register, scale, split, rollback):
    cli.command()(command)


def _print_version(wanted: bool) -> None:
    if wanted:
        typer.echo(f"relight {__version__}")
        raise typer.Exit


@cli.callback()
def _relight(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Serve PyTorch models, TorchServe's archives among them. Start with: relight serve"""


def main() -> None:
    cli(prog_name="relight")


if __name__ == "__main__":
    main()
