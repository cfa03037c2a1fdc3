"""The small interface behind which a handler runs in a thread or in a child."""

import enum
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from workers.failures import Failure
from workers.messages import Reply, Request, Sample


class Remedy(enum.Enum):
    NONE = enum.auto()  # Answer with the error and carry on.
    SPLIT = enum.auto()  # One request may be to blame: run the halves, if the model allows.
    HALVE = enum.auto()  # The batch was too big for memory: run the halves.
    REPLACE = enum.auto()  # The worker is dead or cannot be trusted.
    REQUEUE = enum.auto()  # The worker had died before it saw the batch.
    MOVE = enum.auto()  # Only a thread fails this way: run it again in a process, and stay there.
    DETOUR = enum.auto()  # This one worker cannot load in a thread now.


ENDS_WORKER = frozenset({Remedy.REPLACE, Remedy.REQUEUE, Remedy.MOVE})


@dataclass(frozen=True)
class Fault:
    """A failure, with what to do about it and what a prediction client may hear of it."""

    remedy: Remedy
    message: str  # No traceback or path. For MOVE and DETOUR, the reason for the process.
    failure: Failure | None = None  # None if the handler refused the request on purpose.
    status: int = 500


@dataclass(slots=True)
class Outcome:
    """What came of one load or one call: a result for each request, or one fault for them all."""

    results: list[Reply | Fault] = field(default_factory=list)
    fault: Fault | None = None
    samples: Sequence[Sample] = ()
    handler_s: float = 0.0
    entry: str = ""  # After a load: what it chose to call.


class Channel(Protocol):
    """How a handler reaches the clients of its batch before it returns. Keys are indices into the batch."""

    def send(self, pieces: dict[int, Reply]) -> None: ...

    def departed(self) -> list[int]: ...


class Calls(Channel, Protocol):
    """The channel of an async handler, whose calls overlap. Each call has a key of its own."""

    def receive(self) -> tuple[int, Request] | None:
        """Block until there is a call to start. None says that the worker is finished."""

    def finish(self, key: int, outcome: Outcome) -> None: ...


class Runner(Protocol):
    """Every method blocks and is called by the worker's own thread, except `interrupt`."""

    @property
    def pid(self) -> int: ...

    @property
    def death(self) -> Fault | None:
        """Set, from any thread, if it dies."""

    def start(self) -> Fault | None:
        """Do what comes before the model's own load, and so does not count against `startupTimeout`."""

    def load(self, threads: int) -> Outcome: ...

    def run(self, requests: list[Request], channel: Channel, threads: int) -> Outcome: ...

    def overlap(self, calls: Calls, threads: int) -> Fault | None:
        """Serve an async handler's calls until they end, or until a fault ends the worker."""

    def interrupt(self, report: Callable[[str, str], None]) -> None:
        """Stop the handler without waiting. `report` gets its line and stack, once, from any thread."""

    def close(self) -> None: ...
