"""The small interface behind which a handler runs in a thread or in a child."""

from collections.abc import Callable, Iterable
from typing import Protocol

from workers.messages import Request
from workers.outcome import Call, Channel, Fault, Outcome


class Runner(Protocol):
    """Every method blocks and is called by the worker's own thread, except `interrupt`."""

    killable: bool  # Whether it can be ended at any point, and all that it holds goes with it.
    shares_gil: bool  # Whether its handler can hold up the server and the other workers.

    @property
    def pid(self) -> int: ...

    @property
    def pids(self) -> list[int]:
        """Those of all its ranks."""

    @property
    def death(self) -> Fault | None:
        """Set, from any thread, if it dies."""

    @property
    def asked_to_leave(self) -> bool:
        """Its process has had SIGTERM, and carries on until the server lets it go."""

    def start(self) -> Fault | None:
        """Do what comes before the model's own load, and so does not count against `startupTimeout`."""

    def load(self, threads: int) -> Outcome: ...

    def run(self, requests: list[Request], channel: Channel, threads: int) -> Outcome: ...

    def serve(self, calls: Iterable[Call], threads: int) -> Fault | None:
        """Run calls that overlap, until they end or a fault ends the worker."""

    def interrupt(self, report: Callable[[str, str], None]) -> None:
        """Stop the handler without waiting. `report` gets its line and stack, once, from any thread."""

    def close(self) -> None: ...
