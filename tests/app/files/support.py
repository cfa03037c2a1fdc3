"""Runs in the test's own process, with a real model or one that stands in for it."""

import contextlib
import json
import textwrap

import anyio

from app.config.settings import ModelSettings, Settings
from app.files.inputs import Reading, open_table
from app.files.local import LocalModel
from app.files.model import Answer, Model
from app.files.run import Options, Run
from app.files.signature import Signature


class Echo(Model):
    """Answers with each request's JSON, or with whatever `reply` makes of its value."""

    def __init__(self, reply=None, *, in_flight=4, version="1"):
        super().__init__()
        self.signature, self.in_flight, self.repeatable = Signature(), in_flight, True
        self.reply, self.version, self.seen = reply, version, []

    def running(self):
        return contextlib.nullcontext()

    async def identify(self, excluded):
        return {"its version": self.version}

    async def load(self):
        pass

    async def predict(self, body):
        self.seen.append(value := json.loads(data := body.fields[0].data))
        return (self.reply and await self.reply(value)) or Answer(data)


def local(folder, source, **options):
    (handler := folder / "model.py").write_text(textwrap.dedent(source))
    return LocalModel(settings_in(folder), ModelSettings(handler=str(handler), **options))


def settings_in(folder):
    return Settings(state_dir=folder / ".state", engine_cache_size=0)


def score(model, source, target, **options):
    """The finished run, with what it told its user in `told`."""
    told = []
    run = Run(model, source, target, Options(**options), told.append)
    run.told = told
    anyio.run(run.run)
    return run


def table_of(path, **reading):
    return open_table(path, Reading(**reading), lambda file: False, lambda: None)


def write_lines(path, rows):
    path.write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    return path


def read_lines(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]
