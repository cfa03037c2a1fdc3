"""Makes a model's workers: picks each one's device and placement, and the runner that goes with them."""

import hashlib
import os
import socket
import sys
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from workers.handling.modes import choose_mode
from workers.placement import devices, rules
from workers.placement.rules import Placement
from workers.placement.scan import ScannedCode, read_source
from workers.pools.monitor import CrashMonitor, ThreadInfo
from workers.pools.observer import Incident, Observer
from workers.runners.base import Runner
from workers.runners.process import child, launch
from workers.runners.process.engine import EngineRunner
from workers.runners.process.launch import Launcher
from workers.runners.process.parent import ProcessRunner
from workers.runners.process.ranks import RankGroup
from workers.runners.thread import ThreadRunner
from workers.scheduling.inbox import Inbox
from workers.scheduling.worker import Worker, WorkerPool
from workers.spec import ManagerOptions, ModelSpec


@dataclass(frozen=True)
class Shared:
    """What all pools share."""

    options: ManagerOptions
    hardware: devices.Hardware
    own_cwd: bool  # Whether a thread can have a working directory of its own.
    inbox: Inbox
    observer: Observer
    monitor: CrashMonitor
    devices_in_use: Callable[[], list[str]]
    targets_changed: Callable[[], None]
    on_connection: Callable[[socket.socket, Worker], None]
    worker_ids: Iterator[int]
    on_failure: Callable[[Incident], None] = lambda incident: None
    # As they were before any handler ran.
    environment: dict[str, str] = field(default_factory=lambda: dict(os.environ))
    path: list[str] = field(default_factory=lambda: list(sys.path))
    loaded_in_threads: set[str] = field(default_factory=set)  # Digests of the source that threads loaded.
    launchers: dict[str, Launcher] = field(default_factory=dict)

    def __post_init__(self) -> None:
        for method in "forkserver", "fork", "spawn":
            self.launchers[method] = Launcher(method, self.environment, self.path)


class Builder:
    """Creating one reads the model's source, so do that off the event loop.

    One that is not `opened` stands in for a lazy model whose files are not there yet, and builds nothing.
    """

    def __init__(
        self, spec: ModelSpec, shared: Shared, before_load: Callable[[], None], *, opened: bool = True
    ) -> None:
        self.opened = opened
        self.before_load = before_load  # Each worker's thread calls it first.
        has_budget = shared.options.model_memory or shared.options.gpu_memory
        self.file_bytes = _file_bytes(spec) if opened and has_budget else 0  # For a guess at its size.
        self.planned: list[str] = []  # The devices on which the memory budget has room for its workers.
        self.mode = choose_mode(spec)  # As far as the settings tell. A worker's own is chosen after its load.
        self._shared = shared
        self._source: ScannedCode = read_source(spec) if opened else ScannedCode()
        self.devices = devices.usable_devices(spec, shared.hardware)
        self.placement = rules.place(
            spec, self._source, self.devices[0], shared.hardware, own_cwd=shared.own_cwd
        )
        self.configure(spec)
        self._expects_move = False
        # New code gets a fresh chance in a thread.
        self._identity = hashlib.sha256(f"{spec.label} {self._source.digest}".encode()).hexdigest()[:32]
        if shared.monitor.suspects(self._identity):
            self.move(rules.CRASHED)

    @property
    def on_cpu(self) -> bool:
        return self.devices[0] == "cpu"

    @property
    def digest(self) -> str:
        """Of the model's code."""
        return self._source.digest

    @property
    def takes_cores(self) -> bool:
        """Whether it counts when the cores are shared out. A thread that uses no torch does not."""
        return self._source.uses_torch or not self.placement.in_server

    def configure(self, spec: ModelSpec) -> None:
        """Take a spec that differs only in when the model sleeps and grows."""
        self.spec, options = spec, self._shared.options
        # A model's own requirements may include another torch or numpy than the fork server has imported.
        shares_torch = self._source.uses_torch and not spec.site_dirs
        method = launch.choose_method(options.start_method, shares_torch=shares_torch, wakes=spec.may_sleep)
        self._launcher = self._shared.launchers[method]
        if spec.idle_timeout_s or (spec.lazy and options.model_memory):
            self.move(rules.SLEEPS)

    def move(self, reason: str) -> bool:
        """Make processes from now on. False if it does already, or was told to use threads."""
        if not self.placement.in_server or self.spec.isolation == "thread":
            return False
        self.placement = Placement("process", reason)
        return True

    def note_loaded(self, worker: Worker) -> None:
        if not worker.placement.in_server:
            return
        self._note_thread(worker, worker.spec.response_timeout_s)
        if self._source.files:
            self._shared.loaded_in_threads.add(self._source.digest)

    def may_have_left_something(self, worker: Worker) -> bool:
        """Whether an earlier load of this code in the server could be what made this worker's load fail."""
        return worker.placement.in_server and self._source.digest in self._shared.loaded_in_threads

    def expect_move(self) -> None:
        """Get ready, so that a move will take no longer than a rebuild."""
        if self.spec.isolation == "auto" and not self._expects_move:
            self._expects_move = True
            threading.Thread(target=self._launcher.prepare, daemon=True).start()

    def build(
        self, pool: WorkerPool, *, at_startup: bool, process_reason: str, taken: Sequence[str], alone: bool
    ) -> Worker:
        """`process_reason` is a reason to put just this worker in a process.

        `taken` has the devices of the model's other workers. One that is `alone` shares no weights, unless
        they are those of an adapter's base, which other models may have too.
        """
        alone = alone and not self.spec.base_model
        shared, spec = self._shared, replace(self.spec, weights_dir=None) if alone else self.spec
        where = Placement("process", process_reason) if process_reason else self.placement
        planned = list(Counter(self.planned) - Counter(taken))
        device = devices.choose_device(planned or self.devices, shared.devices_in_use())
        make_runner = partial(self._make_runner, at_startup=at_startup)
        worker_id = next(shared.worker_ids)
        worker = Worker(worker_id, spec, where, device, make_runner, self.before_load, pool, shared.inbox)
        worker.digest = self.digest
        return worker

    def _note_thread(self, worker: Worker, timeout_s: float) -> None:
        if (ident := worker.thread.ident) and (native_id := worker.thread.native_id):
            info = ThreadInfo(ident, native_id, self._identity, self.spec.label, timeout_s)
            self._shared.monitor.note_thread(info)

    def _make_runner(self, worker: Worker, *, at_startup: bool) -> Runner:
        shared, spec, source, on_death = self._shared, worker.spec, self._source, worker.pool.queue.wake_all

        def on_connection(connection: socket.socket) -> None:
            shared.inbox.post(shared.on_connection, connection, worker)

        def on_start() -> None:
            worker.notes = shared.monitor.notes_for(worker.thread.ident or 0, spec, worker.digest)
            self._note_thread(worker, spec.startup_timeout_s)

        if worker.placement.in_server:
            return ThreadRunner(
                spec,
                source,
                at_startup=at_startup,
                on_start=on_start,
                on_connection=on_connection,
                on_death=on_death,
            )
        setup = child.Setup(
            spec=spec,
            device=devices.as_seen_by_child(worker.device),
            environment=launch.child_environment(shared.environment, spec, worker.device),
            path=shared.path,
            own_modules=source.names | frozenset(source.shadowing),
            uses_torch=source.uses_torch,
        )
        arguments = setup, self._launcher, worker.tags, on_death, on_connection
        if spec.command:
            return EngineRunner(*arguments, worker.pool.torch_threads)
        return RankGroup(*arguments) if spec.ranks else ProcessRunner(*arguments)


def _file_bytes(spec: ModelSpec) -> int:
    """The size of the model's weights on the disk, or else of its whole folder."""
    weights = ((spec.manifest or {}).get("model") or {}).get("serializedFile")
    root = spec.model_dir / weights if isinstance(weights, str) else spec.model_dir
    roots = spec.command.files if spec.command else [root]
    inside = (Path(folder, name) for each in roots for folder, _, names in os.walk(each) for name in names)
    return sum(os.path.getsize(file) for file in (*roots, *inside) if os.path.isfile(file))
