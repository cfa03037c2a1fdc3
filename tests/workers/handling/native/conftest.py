import itertools
import sys
import textwrap

import pytest

from tests.workers.handling.native.support import Worker
from workers.spec import ModelSpec

IMPORTS = """\
import asyncio, enum, time
from collections.abc import AsyncIterator, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal
from PIL import Image
from pydantic import BaseModel, Field, field_validator
import relight
from relight import HTTPError, Upload
"""

_numbers = itertools.count()


@pytest.fixture
def typed(server):
    """Deploys a handler that has the usual imports, and returns a function that posts to it."""
    names = []

    def typed(source, name=None, isolation="thread", **config):
        names.append(name := name or f"typed{next(_numbers)}")
        server.deploy(name, IMPORTS + textwrap.dedent(source), config={"isolation": isolation, **config})

        def post(**request):
            return server.predict(name, **request)

        post.name = name
        return post

    yield typed
    for name in names:
        server.admin.delete(f"/models/{name}")


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr("workers.handling.native.entry._stop_gradients", bool)  # Later tests may need them.

    def load(source, named="", **settings):
        name = f"native_handler{next(_numbers)}"
        (tmp_path / f"{name}.py").write_text(IMPORTS + textwrap.dedent(source))
        sys.path_importer_cache.pop(str(tmp_path), None)
        return Worker(ModelSpec(name="m", model_dir=tmp_path, handler=f"{name}.py{named}", **settings))

    return load
