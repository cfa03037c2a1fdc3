"""The contract between a worker and what it loads. `native/`, `torchserve/` and `engine/` implement it."""

from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple, Protocol, runtime_checkable

from ts.context import Context
from workers.description import Description
from workers.messages import Reply, Request
from workers.outcome import Channel, Fault

# Says what an exception from the handler's code means for its requests and for its worker.
Diagnose = Callable[[Exception], Fault]


class EntryPointError(Exception):
    """The handler's module does not say clearly what to call, or how."""


class Found(NamedTuple):
    """A handler that has been imported, and is yet to be loaded."""

    module: ModuleType
    target: Any  # Its class or its function.
    description: Description  # What is known so far: the entry's name, and any task.


class Entry(Protocol):
    """Each request is decoded and prepared alone, a batch is run together, and each result is encoded alone.

    Only the entry knows what its items and results are. A request that fails alone becomes a `Fault`,
    which the later steps pass on in its place.
    """

    target: Any  # The handler's instance, or its function as written.

    def describe(self) -> Description: ...

    def decode(self, request: Request) -> Any:
        """Return the request's item. Like `prepare`, it raises only an error that must end the worker."""

    def prepare(self, item: Any) -> Any:
        """Run the handler's `prepare` stage, if it has one.

        This and `decode` may run in a helper process, so the item that comes of them can be pickled.
        """

    def run(self, items: list[Any], context: Context, channel: Channel) -> Any:
        """Return a list with a result for each item, or one `Fault` for them all.

        For an async handler, return an awaitable of that. Raise what the handler raises.
        """

    def encode(self, result: Any) -> Reply | Fault:
        """Never raises, and may run on any thread."""


@runtime_checkable
class Watched(Protocol):
    """An async entry that depends on something that can fail between calls."""

    async def watch(self) -> Fault:
        """Return the fault that ends the worker, once there is one."""
