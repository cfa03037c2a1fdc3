"""The worker's side of its helpers: hand out the work, take the results, and replace a helper that dies."""

import contextlib
import itertools
import mmap
import os
import queue
import signal
import socket
import tempfile
import threading
from concurrent.futures import Future, wait
from dataclasses import dataclass, field, replace
from multiprocessing.connection import Connection
from typing import TYPE_CHECKING

from workers import clock
from workers.failures import Failure
from workers.handling import deaths, diagnosis
from workers.handling.repeats import may_repeat
from workers.handling.stages import helper, transfer
from workers.handling.stages.fork_server import HelperForkServer, sockets_and_pipes
from workers.handling.stages.stage import Stage, Unfit
from workers.logs import log
from workers.messages import Request
from workers.outcome import Fault, Remedy

if TYPE_CHECKING:
    from workers.handling.handler import Handler

MIN_SHARE_S = 0.002  # Less work than this is not worth a further helper.
IDLE_CHECK_S = 0.5  # How soon a helper that dies while idle is replaced.
DUMP_S = 0.3  # For a stuck helper to write its stack.
MAX_DUMP_BYTES = 2**20


@dataclass(eq=False)
class Share:
    """One helper's part of a batch."""

    requests: list[Request]
    answer: Future[helper.Answer] = field(default_factory=Future)


class _HelperSlot:
    """What one helper and all its replacements use. Only its thread changes it."""

    def __init__(self) -> None:
        self.memory = mmap.mmap(-1, transfer.SHARED_BYTES)
        self.dumps = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        self.pid = 0
        self.link: Connection
        self.share: Share | None = None


class Helpers:
    """Creating it forks, so do that before the worker has threads at work. Raises OSError."""

    def __init__(self, handler: "Handler", stage: Stage, count: int) -> None:
        self._spec = handler.spec
        self._pinned = handler.optimizer.on_cuda
        self._waiting: queue.SimpleQueue[Share | None] = queue.SimpleQueue()  # Bounded by the mode's depth.
        self._slots = slots = [_HelperSlot() for _ in range(count)]
        self._seconds_a_row = MIN_SHARE_S
        self._fork_server = HelperForkServer(
            lambda at, link: helper.main(handler, stage, Connection(link), slots[at].memory, slots[at].dumps),
            withheld=sockets_and_pipes() - handler.own_descriptors if handler.own_descriptors else set(),
        )
        self._all_done = threading.Barrier(count, self._fork_server.close)
        try:
            for slot in slots:
                self._start(slot)
        except OSError:
            self._fork_server.close()
            raise
        for slot in slots:
            threading.Thread(target=self._attend, args=[slot], name="helper", daemon=True).start()

    def submit(self, requests: list[Request], *, divisible: bool) -> list[Share]:
        worth = int(len(requests) * self._seconds_a_row / MIN_SHARE_S) if divisible else 1
        count = max(min(worth, len(requests), len(self._slots)), 1)
        ends = [len(requests) * part // count for part in range(count + 1)]
        shares = [Share(requests[start:end]) for start, end in itertools.pairwise(ends)]
        for share in shares:
            self._waiting.put(share)
        return shares

    def collect(self, shares: list[Share], timeout_s: float) -> list[helper.Answer]:
        """Wait for one batch. Helpers that are still at it after `timeout_s` are replaced."""
        deadline = clock.now() + timeout_s
        while late := wait([share.answer for share in shares], deadline - clock.now()).not_done:
            if clock.now() >= deadline:
                return [self._stop([share for share in shares if share.answer in late])]
        return [share.answer.result() for share in shares]

    def close(self) -> None:
        """The helpers end once they have done what was submitted. Submit nothing afterwards."""
        for _ in self._slots:
            self._waiting.put(None)

    def _stop(self, late: list[Share]) -> Fault:
        running = [share for share in late if not share.answer.cancel()]
        for signum in (helper.DUMP_SIGNAL, signal.SIGKILL):
            for slot in self._slots:
                if (pid := slot.pid) and slot.share in running:
                    with contextlib.suppress(ProcessLookupError):
                        os.kill(pid, signum)
            done = wait([share.answer for share in running], DUMP_S).done
        ends = (each.result() for each in done)
        stuck = next((end.failure for end in ends if isinstance(end, Fault) and end.failure), None)
        where = (stuck.location, stuck.traceback) if stuck else ("", "")
        return diagnosis.from_timeout(self._spec, Remedy.NONE, "no answer from a preprocess helper", *where)

    # The rest runs in a slot's thread.

    def _attend(self, slot: _HelperSlot) -> None:
        while True:
            try:
                share = self._waiting.get(timeout=IDLE_CHECK_S)
            except queue.Empty:
                with contextlib.suppress(OSError):  # The next share meets the same error, and reports it.
                    self._revive(slot)
                continue
            if share is None:
                break
            if share.answer.set_running_or_notify_cancel():
                share.answer.set_result(self._answer(slot, share))
        self._all_done.wait()
        slot.link.close()

    def _answer(self, slot: _HelperSlot, share: Share) -> helper.Answer:
        try:
            self._revive(slot)
            return self._ask(slot, share)
        except OSError as error:
            failure = Failure(
                kind="death", type=type(error).__name__, message=f"no helper can start: {error}"
            )
            # Another helper may have prepared a part of the batch.
            remedy = Remedy.REQUEUE if may_repeat(self._spec) else Remedy.REPLACE
            return Fault(remedy, "Worker died: it could not replace a preprocess helper", failure)
        except Exception as error:  # Such as a request that cannot be pickled, or no memory to pin.
            return Unfit.by("passing a batch", error)

    def _ask(self, slot: _HelperSlot, share: Share) -> helper.Answer:
        slot.share = share
        try:
            slot.link.send(share.requests)
            answer: helper.Answer = slot.link.recv()
        except (EOFError, OSError):
            failure = self._replace(slot)
            return Fault(Remedy.SPLIT, f"Prediction failed: {failure.message}", failure)
        finally:
            slot.share = None
        if isinstance(answer, Unfit):  # No other batch may see what it has written.
            self._replace(slot)
        if not isinstance(answer, helper.Prepared):
            return answer
        self._seconds_a_row += (answer.seconds / len(share.requests) - self._seconds_a_row) / 4
        return answer._replace(arrays=transfer.fetch(answer.arrays, slot.memory, pinned=self._pinned))

    def _revive(self, slot: _HelperSlot) -> None:
        if not slot.pid:
            self._start(slot)
        elif slot.link.poll():  # An idle helper says nothing, so this is the end of its socket.
            log.warning("While it was idle, %s. It has been replaced", self._replace(slot).summary)

    def _replace(self, slot: _HelperSlot) -> Failure:
        pid, slot.pid = slot.pid, 0
        slot.link.close()
        code = self._fork_server.reap(pid)
        slot.dumps.seek(0)
        dump = slot.dumps.read(MAX_DUMP_BYTES).decode(errors="replace")
        self._start(slot)
        failure = deaths.explain(code, dump, self._spec.model_dir, oom_killed=None).failure
        assert failure is not None
        return replace(failure, message=f"a preprocess helper died: {failure.message}")

    def _start(self, slot: _HelperSlot) -> None:
        slot.dumps.seek(0)
        slot.dumps.truncate()
        ours, theirs = socket.socketpair()
        with ours, theirs:
            slot.pid = self._fork_server.start(self._slots.index(slot), theirs.fileno())
            slot.link = Connection(ours.detach())
