"""Makes a model's workers: picks each one's device and placement, and the runner that goes with them."""

import hashlib
import itertools
import os
import sys
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from workers.placement import devices
from workers.placement import rules as placement
from workers.placement.rules import Placement
from workers.placement.scan import Source, read_source
from workers.pools.crash_log import CrashLog
from workers.pools.observer import Observer
from workers.runners.base import Runner
from workers.runners.process import child, launch
from workers.runners.process.parent import ProcessRunner
from workers.runners.process.ranks import RankGroup
from workers.runners.thread import ThreadRunner
from workers.scheduling import modes
from workers.scheduling.inbox import Inbox
from workers.scheduling.worker import Owner, Worker
from workers.spec import ModelSpec, SupervisorOptions


@dataclass(frozen=True)
class Site:
    """What all pools share."""

    options: SupervisorOptions
    hardware: devices.Hardware
    own_cwd: bool  # Whether a thread can have a working directory of its own.
    inbox: Inbox
    observer: Observer
    crashes: CrashLog
    devices_in_use: Callable[[], list[str]]
    targets_changed: Callable[[], None]
    worker_ids: Iterator[int] = field(default_factory=itertools.count)
    # As they were before any handler ran.
    environment: dict[str, str] = field(default_factory=lambda: dict(os.environ))
    path: list[str] = field(default_factory=lambda: list(sys.path))


class Builder:
    """Creating one reads the model's source, so do that off the event loop."""

    def __init__(self, spec: ModelSpec, site: Site) -> None:
        modes.check(spec)
        self.spec = spec
        self._site = site
        self._source: Source = read_source(spec)
        self._devices = devices.usable_devices(spec, site.hardware)
        self.placement = placement.place(
            spec, self._source, self._devices[0], site.hardware, own_cwd=site.own_cwd
        )
        # A model's own requirements may include another torch or numpy than the fork server has imported.
        shares_torch = self._source.uses_torch and not spec.site_dirs
        self._start_method = launch.choose_method(site.options.start_method, shares_torch=shares_torch)
        self._expects_move = False
        # New code gets a fresh chance in a thread.
        self._identity = hashlib.sha256(f"{spec.label} {self._source.digest}".encode()).hexdigest()[:32]
        if site.crashes.suspects(self._identity):
            self.move(placement.CRASHED)

    @property
    def takes_cores(self) -> bool:
        """A thread without torch is taken for glue, like a workflow's function, until it hogs the GIL."""
        return self._source.uses_torch or self.placement.isolation == "process"

    def move(self, reason: str) -> bool:
        """Make processes from now on. False if it does already, or was told to use threads."""
        if self.placement.isolation == "process" or self.spec.isolation == "thread":
            return False
        self.placement = Placement("process", reason)
        return True

    def expect_move(self) -> None:
        """Get ready, so that a move will take no longer than a rebuild."""
        if self.spec.isolation == "auto" and not self._expects_move:
            self._expects_move = True
            threading.Thread(target=launch.warm_up, args=[self._start_method], daemon=True).start()

    def build(self, owner: Owner, *, at_startup: bool, detour: str = "") -> Worker:
        """`detour` is a reason to put just this worker in a process."""
        site, spec = self._site, self.spec
        where = Placement("process", detour) if detour else self.placement
        device = devices.choose_device(self._devices, site.devices_in_use())

        def make_runner(worker: Worker) -> Runner:
            if where.isolation == "thread":
                return ThreadRunner(spec, self._source, at_startup=at_startup, on_start=self._note_thread)
            return self._process_runner(worker, owner)

        serve = modes.serving(spec)
        return Worker(next(site.worker_ids), spec, where, device, make_runner, serve, owner, site.inbox)

    def _note_thread(self) -> None:
        self._site.crashes.note_thread(self._identity, self.spec.label)

    def _process_runner(self, worker: Worker, owner: Owner) -> Runner:
        site, spec, source = self._site, self.spec, self._source
        setup = child.Setup(
            spec=spec,
            device=devices.as_seen_by_child(worker.device),
            environment=launch.child_environment(site.environment, spec, worker.device),
            path=site.path,
            own_modules=source.names | frozenset(source.shadowing),
            uses_torch=source.uses_torch,
        )
        kind = RankGroup if spec.ranks else ProcessRunner
        return kind(setup, self._start_method, worker.tags, owner.queue.wake_all)
