"""A torchrun model's worker: a group of children that start, fail and are rebuilt together."""

import functools
import socket
import threading
import uuid
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed, wait
from dataclasses import dataclass, replace

from workers import host
from workers.failures import Failure
from workers.logs import Tags
from workers.messages import Reply, Request
from workers.outcome import ENDS_WORKER, Call, Channel, Fault, Outcome, Remedy
from workers.ports import free_port
from workers.runners.process.child import Setup
from workers.runners.process.launch import Launcher
from workers.runners.process.parent import ProcessRunner

# How long the other ranks have to return once one has failed. Past it they are waiting for that one.
OUT_OF_STEP_S = 2.0


class RankGroup:
    """Rank 0 answers. Every rank is given each batch, except in a pipeline, where rank 0 passes it on."""

    killable, shares_gil = True, False

    def __init__(
        self,
        setup: Setup,
        launcher: Launcher,
        tags: Tags,
        on_death: Callable[[], None],
        on_connection: Callable[[socket.socket], None],
    ) -> None:
        self._pipeline = setup.spec.parallel_type == "pp"
        self.death: Fault | None = None  # The first, since the others' follow from it.
        self._on_death = on_death
        self._ending = False
        self._ranks = [
            ProcessRunner(each, launcher, tags, functools.partial(self._rank_died, number), on_connection)
            for number, each in enumerate(_setups(setup))
        ]
        self._threads = ThreadPoolExecutor(len(self._ranks), f"ranks-{tags.get('worker')}")

    @property
    def pid(self) -> int:
        return self._ranks[0].pid

    @property
    def pids(self) -> list[int]:
        return [rank.pid for rank in self._ranks]

    @property
    def asked_to_leave(self) -> bool:
        return any(rank.asked_to_leave for rank in self._ranks)

    def start(self) -> Fault | None:
        return self._on_each(self._ranks, lambda number, rank: Outcome(fault=rank.start())).fault

    def load(self, threads: int) -> Outcome:
        return self._on_each(self._ranks, lambda number, rank: rank.load(self._share(threads)))

    def run(self, requests: list[Request], channel: Channel, threads: int) -> Outcome:
        ranks = self._ranks[:1] if self._pipeline else self._ranks
        answers: dict[int, list[int]] = {}

        def run_one(number: int, rank: ProcessRunner) -> Outcome:
            outcome = rank.run(requests, _RankChannel(channel, answers, number), self._share(threads))
            failure = outcome.fault and outcome.fault.failure
            # What the other ranks return is not used, so it need not be a result for each request.
            return Outcome() if number and failure and failure.type == "WrongResults" else outcome

        return self._on_each(ranks, run_one, alone=len(requests) == 1)

    def serve(self, calls: Iterable[Call], threads: int) -> Fault | None:
        raise AssertionError("choose_mode refuses an async handler with ranks")

    def interrupt(self, report: Callable[[str, str], None]) -> None:
        """Every rank's stack is reported: those that wait in a collective look as stuck as the cause."""
        self._ending = True
        stacks: dict[int, tuple[str, str]] = {}
        lock = threading.Lock()

        def gather(number: int, location: str, stack: str) -> None:
            with lock:
                stacks[number] = location, stack
                if len(stacks) == len(self._ranks):
                    stuck = [(n, *stacks[n]) for n in sorted(stacks) if stacks[n][1]]
                    report(stuck[0][1] if stuck else "", "".join(f"Rank {n}:\n{s}" for n, _, s in stuck))

        for number, rank in enumerate(self._ranks):
            rank.interrupt(functools.partial(gather, number))

    def close(self) -> None:
        self._ending = True
        list(self._threads.map(ProcessRunner.close, self._ranks))
        self._threads.shutdown()

    def _rank_died(self, number: int) -> None:
        fault = self._ranks[number].death
        assert fault is not None
        self.death = self.death or _from_rank(number, fault)
        if self._pipeline and not self._ending:  # We are waiting for rank 0 alone, and it for the dead one.
            self._ranks[0].kill()
        self._on_death()

    def _share(self, threads: int) -> int:
        return max(1, threads // len(self._ranks))

    def _on_each(
        self,
        ranks: Sequence[ProcessRunner],
        call: Callable[[int, ProcessRunner], Outcome],
        alone: bool = True,
    ) -> Outcome:
        """Rank 0's outcome, or else the first fault: the others' are usually its consequences."""
        futures = [self._threads.submit(call, number, rank) for number, rank in enumerate(ranks)]
        for future in as_completed(futures):
            outcome = future.result()
            if outcome.fault is None:
                continue
            fault = _from_rank(futures.index(future), outcome.fault)
            in_step = fault.remedy not in ENDS_WORKER and not wait(futures, OUT_OF_STEP_S).not_done
            if self.death is not None:  # Another rank's broken connection may be heard of first.
                fault, in_step = self.death, False
            if not in_step:
                for rank in self._ranks:
                    rank.kill()
                wait(futures)
                fault = _ending_the_group(fault, alone=alone)
            return replace(outcome, fault=fault)
        return futures[0].result()


@dataclass
class _RankChannel:
    """The nth time that any rank asks who has left, it hears the same, so that all stop at one step."""

    channel: Channel
    answers: dict[int, list[int]]  # All the ranks share it.
    number: int
    asked: int = 0

    def send(self, pieces: Mapping[int, Reply | Fault]) -> None:
        if self.number == 0:
            self.channel.send(pieces)

    def departed(self) -> list[int]:
        self.asked += 1
        return self.answers.setdefault(self.asked, self.channel.departed())


def _from_rank(number: int, fault: Fault) -> Fault:
    failure = fault.failure and replace(fault.failure, message=f"{fault.failure.message} [rank {number}]")
    return replace(fault, failure=failure)


def _ending_the_group(fault: Fault, *, alone: bool) -> Fault:
    """Never REQUEUE: some rank saw the batch."""
    if fault.failure is None and not alone:  # A refusal, which may quote any request of the batch.
        failure = Failure(kind="death", type="OutOfStep", message=f"only one rank refused: {fault.message}")
        return Fault(Remedy.REPLACE, "Worker died: its ranks fell out of step", failure, fault.status)
    return replace(fault, remedy=Remedy.REPLACE)


def _setups(setup: Setup) -> list[Setup]:
    """With the variables that torchrun sets. Each group has a port of its own, so none meets an old one."""
    port = free_port()
    size = setup.spec.ranks
    shared = {
        "GLOO_SOCKET_IFNAME": host.loopback_interface(),
        **setup.environment,
        **dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE", "ROLE_WORLD_SIZE"), str(size)),
        "GROUP_RANK": "0",
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(port),
        "TORCHELASTIC_RUN_ID": uuid.uuid4().hex,
    }
    return [
        replace(
            setup,
            device=f"cuda:{rank}" if size > 1 and setup.device.startswith("cuda") else setup.device,
            environment=shared | dict.fromkeys(("RANK", "LOCAL_RANK", "ROLE_RANK"), str(rank)),
        )
        for rank in range(size)
    ]
