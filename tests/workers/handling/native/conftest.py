import itertools
import textwrap

import pytest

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
