"""`relight run`."""

from pathlib import Path
from typing import Annotated, Any, Literal

import typer
from typer import Argument, Option

from app.cli import targets as shared
from app.cli.output.terminal import fail

_COLUMN = "Send this column's value, or repeat it to send several as an object. INPUT= names what it is for."


@shared.with_model_flags
def run(
    model: Annotated[
        str,
        Argument(help="A target, as for serve. With --url, a model's NAME or NAME/VERSION.", metavar="MODEL"),
    ],
    source: Annotated[
        Path, Argument(help="A JSONL, CSV or Parquet file, or a folder of files.", metavar="INPUT")
    ],
    output: Annotated[Path, Option("--output", "-o", help="A new .jsonl or .parquet file.")],
    column: Annotated[list[str] | None, Option(help=_COLUMN, metavar="[INPUT=]COLUMN")] = None,
    keep: Annotated[
        list[str] | None, Option(help="Carry these columns into the output.", metavar="A,B")
    ] = None,
    param: Annotated[
        list[str] | None, Option(help="An input that is the same for every row.", metavar="NAME=VALUE")
    ] = None,
    split_failed_batches: Annotated[
        bool, Option("--split-failed-batches", help="The handler may run a row twice, so give it batches.")
    ] = False,
    url: Annotated[str | None, Option(help="Use the server at this address.", metavar="ADDRESS")] = None,
    key: Annotated[str, Option(help="That server's key, if it asks for one.", show_default=False)] = "",
    wait: Annotated[
        float, Option(help="How long to wait for a model that takes no rows.", min=0, metavar="SECONDS")
    ] = 60,
    format: Annotated[
        Literal["jsonl", "csv", "parquet"] | None, Option(help="The input's, if its name does not tell.")
    ] = None,
    encoding: Annotated[str | None, Option(help="The input's, if not UTF-8.")] = None,
    delimiter: Annotated[str | None, Option(help="What separates a CSV's cells.", metavar="CHAR")] = None,
    header_line: Annotated[int | None, Option(help="The line of a CSV's header.", min=1, metavar="N")] = None,
    decimal: Annotated[Literal[".", ","] | None, Option(help="The decimal mark of a CSV's numbers.")] = None,
    workers: Annotated[int | None, Option(help="Copies of the model.", min=1, metavar="N")] = None,
    response_timeout: Annotated[
        float | None, Option(help="How long a batch may take.", min=0.001, metavar="SECONDS")
    ] = None,
    config: shared.Config = None,
    verbose: Annotated[
        bool, Option("--verbose", "-v", help="Show the log, and what handlers print.")
    ] = False,
    **options: Any,
) -> None:
    """Score a file's rows. After an interruption, the same command goes on."""
    from app.cli import running
    from app.files.errors import RunError
    from app.files.inputs import Reading
    from app.files.run import Options

    options |= {"workers": workers, "response_timeout": response_timeout}
    if url is not None and (strays := [name for name, value in options.items() if value]):
        fail(f"--{strays[0].replace('_', '-')} does not go with --url, since that server runs the model", 2)
    if malformed := [text for text in param or () if "=" not in text]:
        fail(f"--param takes NAME=VALUE, not {malformed[0]!r}", 2)
    reading = Reading(
        format=format,
        encoding=encoding,
        delimiter="\t" if delimiter in ("\\t", "tab") else delimiter,
        header_line=header_line,
        decimal=decimal,
    )
    parameters = dict(text.split("=", 1) for text in param or ())
    how = Options(
        reading=reading, columns=column or (), keep=keep or (), parameters=parameters, patience_s=wait
    )
    if url is None:
        settings = shared.settings_for(
            [model], config, options | {"split_failed_batches": split_failed_batches}
        )
    else:
        settings = shared.settings_for([], config, {})
    try:
        if url is None:
            scorer: Any = running.local_model(settings)
        else:
            scorer = running.remote_model(settings, url, model, key, may_repeat=split_failed_batches)
        raise typer.Exit(running.score(settings, scorer, source, output, how, verbose=verbose))
    except RunError as error:
        fail(error, 2)
