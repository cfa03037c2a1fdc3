"""Calling another model from a handler."""

from collections.abc import AsyncGenerator, Generator
from contextvars import ContextVar
from typing import Any, NamedTuple, Protocol

from relight.messages import HTTPError


class ModelError(HTTPError):
    """Another model gave an error. Unless the handler catches it, its own client gets the same status."""


class Question(NamedTuple):
    name: str
    version: str | None
    body: Any
    fields: dict[str, Any]
    streamed: bool  # Otherwise the answer is one value.


class Caller(Protocol):
    """The way to the server from the call that a handler is in."""

    def ask(self, question: Question) -> Generator[Any, None, None]: ...

    def ask_async(self, question: Question) -> AsyncGenerator[Any, None]: ...


# A worker sets this in its own thread, and in each task of an async handler.
current_caller: ContextVar[Caller | None] = ContextVar("relight.caller", default=None)


class Model:
    """Another model of this server. `body` is sent as a result would be, and `fields` as a JSON object."""

    def __init__(self, name: str, version: str | None = None) -> None:
        self.name = name
        self.version = version
        self._maker = current_caller.get()  # A thread that the handler starts has no caller of its own.

    def predict(self, body: Any = None, /, **fields: Any) -> Any:
        """The model's answer, decoded by its Content-Type. The pieces of a stream are joined."""
        (answer,) = self._caller().ask(Question(self.name, self.version, body, fields, False))
        return answer

    def stream(self, body: Any = None, /, **fields: Any) -> Generator[Any, None, None]:
        """The pieces of the model's answer, as they come. Closing the generator cancels the request."""
        return self._caller().ask(Question(self.name, self.version, body, fields, True))

    async def apredict(self, body: Any = None, /, **fields: Any) -> Any:
        """`predict`, for an `async def` handler."""
        question = Question(self.name, self.version, body, fields, False)
        (answer,) = [each async for each in self._caller().ask_async(question)]
        return answer

    def astream(self, body: Any = None, /, **fields: Any) -> AsyncGenerator[Any, None]:
        """`stream`, for an `async def` handler."""
        return self._caller().ask_async(Question(self.name, self.version, body, fields, True))

    def _caller(self) -> Caller:
        if caller := current_caller.get() or self._maker:
            return caller
        raise RuntimeError(
            "Only a handler that relight runs can call another model. For a thread of your own, call "
            "relight.model before you start the thread. In a test, use relight.testing.Client"
        )


def model(name: str, version: str | None = None) -> Model:
    """The model of this server with that name, in its default version. It is looked up for each call."""
    return Model(name, version)
