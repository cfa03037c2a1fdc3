"""What `relight check` prints about one model or workflow."""

import json
import os
from pathlib import Path
from typing import Any

from rich.text import Text

from app.cli.output.hints import hint_for
from app.cli.output.samples import SampleInput
from app.cli.output.terminal import plain, row
from workers.failures import Failure
from workers.messages import Reply

MAX_SHOWN_CHARS = 400


class CheckReport:
    def __init__(self, title: str) -> None:
        self.title = title
        self.passed = True
        self._rows: list[Text] = []

    def add(self, label: str, text: object, style: str = "") -> None:
        self._rows.append(row(label, text, style))

    def add_sample(self, sample: SampleInput | None) -> None:
        self.add("sample", *([sample.label] if sample else ["none sent; give one with --sample FILE", "dim"]))

    def fail(
        self, label: str, text: object, failure: Failure | None = None, folder: Path | None = None
    ) -> None:
        """`folder` is left out of paths, since it is usually temporary."""
        self.passed = False
        prefix = f"{folder}{os.sep}"
        self.add(label, str(text).replace(prefix, ""), "red")
        if failure and failure.traceback:
            self.add("traceback", failure.traceback.rstrip().replace(prefix, ""))
        if failure and (hint := hint_for(failure)):
            self.add("hint", hint, "yellow")

    def render(self) -> Text:
        verdict = ("passed", "green") if self.passed else ("FAILED", "bold red")
        return Text("\n").join([Text.assemble(plain(self.title, "bold"), " ", verdict), *self._rows])


def value_of(reply: Reply) -> Any:
    """Its JSON, or else its bytes."""
    try:
        return json.loads(reply.body)
    except (ValueError, RecursionError):
        return reply.body


def shown(reply: Reply) -> str:
    value = value_of(reply)
    try:
        text = value.decode() if isinstance(value, bytes) else json.dumps(value, ensure_ascii=False)
    except UnicodeDecodeError:
        return f"{len(reply.body)} bytes of {reply.content_type or 'binary data'}"
    return text if len(text) <= MAX_SHOWN_CHARS else f"{text[:MAX_SHOWN_CHARS]}... ({len(reply.body)} bytes)"
