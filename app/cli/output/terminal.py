"""Writing to a terminal or a pipe. Names, messages and answers are others' text, and stay text."""

import re
from typing import NoReturn

import typer
from rich.console import Console
from rich.text import Text

_COLOUR = re.compile(r"\x1b\[[\d;]*m")  # torch puts these in its messages.
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def console(*, stderr: bool = False) -> Console:
    """It never breaks a line, which would spoil a path or a command for pasting."""
    return Console(stderr=stderr, soft_wrap=True, markup=False, highlight=False, emoji=False)


def plain(text: object, style: str = "") -> Text:
    """With control characters spelled out, so that nothing in it drives the terminal."""
    return Text(_CONTROL.sub(lambda match: ascii(match[0])[1:-1], _COLOUR.sub("", str(text))), style)


def row(label: str, text: object, style: str = "") -> Text:
    """One labelled fact under a heading."""
    return Text.assemble((f"  {label:<10} ", "dim"), plain(str(text).replace("\n", "\n" + " " * 13), style))


def warn(message: object) -> None:
    console(stderr=True).print(plain(f"Warning: {message}", "yellow"))


def fail(message: object, status: int = 1) -> NoReturn:
    console(stderr=True).print(Text.assemble(("Error: ", "bold red"), plain(message)))
    raise typer.Exit(status)
