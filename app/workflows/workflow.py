"""One registered workflow."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field

import anyio

from app.config.settings import WorkflowSettings
from app.registry.model import Model
from app.sources.opener import Opener
from app.workflows.archive import Archive
from app.workflows.spec import Spec


@dataclass(kw_only=True, eq=False)
class Workflow:
    url: str  # As it was given, so it may hold a signature.
    declared: WorkflowSettings  # Enough to register it again.
    archive: Archive
    opener: Opener
    models: dict[str, Model] = field(default_factory=dict)  # By node.
    _requests: int = 0
    _idle: anyio.Event | None = None

    @property
    def name(self) -> str:
        return self.declared.name

    @property
    def spec(self) -> Spec:
        return self.archive.spec

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        """A request half-way through the graph needs nodes whose queues do not know of it yet."""
        self._requests += 1
        try:
            yield
        finally:
            self._requests -= 1
            if self._idle is not None and not self._requests:
                self._idle.set()

    async def wait_idle(self) -> None:
        if self._requests:
            self._idle = anyio.Event()
            await self._idle.wait()
