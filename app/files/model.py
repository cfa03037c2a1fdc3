"""What scoring needs of a model, whether it runs here or in a server."""

import abc
from typing import Any, NamedTuple

from app.files.digests import Excluded
from app.files.requests import Body
from app.files.signature import Signature

ONE_AT_A_TIME = (
    "The handler gets one row at a time, so that a bad row fails alone and none is run twice. If it can "
    "safely run a row twice, add --split-failed-batches for full speed."
)


class Answer(NamedTuple):
    output: bytes = b""  # One line of JSON.
    is_binary: bool = False  # The output is a `data:` URL.
    error: str = ""
    status: int = 200  # It is 0 for a row that was never sent.
    shared: bool = False  # Another row may be to blame for the error.


class Busy(Exception):
    """The model cannot take the request now, and its handler has not seen it."""


class Model(abc.ABC):
    """The attributes hold once `load` has returned."""

    signature: Signature
    in_flight: int  # How many requests keep it busy.
    repeatable: bool  # Whether a row that may have failed for another's sake is run again alone.

    def __init__(self) -> None:
        self.notes: list[str] = []

    @abc.abstractmethod
    async def identify(self, excluded: Excluded) -> dict[str, Any]:
        """What must stay the same for a run to go on, by a name for the user. Raises RunError."""

    @abc.abstractmethod
    async def load(self) -> None:
        """Raises RunError."""

    @abc.abstractmethod
    async def predict(self, body: Body) -> Answer:
        """Raises Busy or RunError."""
