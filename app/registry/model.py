"""One registered version of a model."""

import time
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import anyio

from app.config.settings import OPTIONS, ModelSettings
from app.registry.resolve import Resolved
from app.sources.opener import Opener
from app.sources.urls import public_url
from workers.pools.pool import Pool
from workers.spec import ModelSpec


@dataclass(eq=False)
class Model:
    url: str  # As it was given, so it may hold a signature: show `public_url`.
    pool: Pool
    declared: ModelSettings  # Enough to register it again as it is now.
    resolved: Resolved
    opener: Opener
    hidden: bool = False  # Served and described, but neither listed nor saved in snapshots.
    workflow: str = ""  # The workflow that it is a node of, which alone adds, removes and restores it.
    opening: anyio.Lock = field(default_factory=anyio.Lock)  # A reload may meet a lazy model's first request.
    opened_at: float = field(default_factory=time.time)

    @property
    def spec(self) -> ModelSpec:
        return self.pool.spec

    @cached_property
    def name(self) -> str:
        return self.spec.name

    @cached_property
    def version(self) -> str:
        return self.spec.version

    @property
    def public_url(self) -> str:
        return public_url(self.url)

    @cached_property
    def from_api(self) -> bool:
        return self.opener.from_api

    def redeclare(self, **changes: Any) -> None:
        self.declared = self.declared.model_copy(update=changes)

    def configure(self, options: Mapping[str, Any]) -> None:
        """Change options that its workers do not read, such as `idle_timeout`. Call `scale` next."""
        spec = replace(self.spec, **{OPTIONS[name].name: value for name, value in options.items()})
        self.pool.configure(spec)
        self.resolved = replace(self.resolved, spec=spec)
        self.redeclare(**options)

    def scale(self, min_workers: int, max_workers: int, *, wake: bool = True) -> None:
        self.pool.scale(min_workers, max_workers, wake=wake)
        self.redeclare(min_workers=min_workers, max_workers=max_workers)
