"""The supervisor: it holds the ports, and starts a server process again when that dies or freezes."""

import contextlib
import math
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from multiprocessing.connection import wait
from pathlib import Path

import psutil

from app.supervision.folders import LockedFolder, sweep
from app.supervision.life import note_exit
from app.supervision.plan import ALIVE, HANDLED_SIGNALS, HURRY, LEAVING, MEETING, OPENED, STARTED, read_plan

RESTART_DELAYS_S = (0, 1, 2, 4, 8)  # After one more death in a row, the supervisor gives up.
STEADY_AFTER_S = 60  # A process that lived this long starts the count afresh.
EXIT_GRACE_S = 10  # What a stopping server gets beyond `shutdown_timeout`, or after a second Ctrl+C.
FROZEN_AFTER_S = 10  # How long one of several processes may stand still while another runs.
_RUN_FOLDER = "relight-run-"


@dataclass(eq=False)
class _Slot:
    """One server process, through all its lives."""

    index: int
    process: subprocess.Popen[bytes] | None = None
    sock: socket.socket | None = None
    news: bytes = b""  # What it has told us in this life.
    start_at: float = 0.0  # When it started, or is due to.
    deaths: int = 0  # In a row.
    heartbeats: int = 0
    activity: object = None  # As it was at the last check.
    frozen_s: int = 0
    killed_for: str = ""  # What it did in this life, if we killed it for standing still.

    def has_run(self) -> bool:
        """Whether it has done anything since this was last asked.

        Without heartbeats it may be starting, or have a thread that holds the GIL, which is for its crash
        monitor to judge. Both use the CPU, as a stopped or deadlocked process does not.
        """
        before, self.activity = self.activity, self.heartbeats
        if self.process:
            with contextlib.suppress(psutil.Error):
                process = psutil.Process(self.process.pid)
                self.activity = self.heartbeats, process.cpu_times(), process.num_ctx_switches()
        return self.activity != before


class Supervisor:
    def __init__(self, plan_fd: int) -> None:
        self._plan_fd, self._plan = plan_fd, read_plan(plan_fd)
        self._slots = [_Slot(index) for index in range(self._plan.processes)]
        # Both ends stay open here too, since macOS may close a socket that is only on its way to a process.
        self._links: dict[tuple[int, int], tuple[socket.socket, socket.socket]] = {}
        sweep(Path(tempfile.gettempdir()).glob(f"{_RUN_FOLDER}*"))  # Those of supervisors that were killed.
        self._run_folder = LockedFolder(Path(tempfile.gettempdir()), _RUN_FOLDER)
        self._ready_fd, self._started_line = self._plan.ready_fd, self._plan.started_line  # Until used.
        self._stopping = self._gave_up = False
        self._kill_at = math.inf
        self._check_at = 0.0 if len(self._slots) > 1 else math.inf
        self._status = 0
        # Their other ends close only when we die, and the server dies then too. A pipe signals one process.
        self._lifelines = [os.pipe()[0] for _ in self._slots]
        self._signals, self._wakeup = socket.socketpair()
        self._wakeup.setblocking(False)
        signal.set_wakeup_fd(self._wakeup.fileno(), warn_on_full_buffer=False)
        for signum in (*HANDLED_SIGNALS, signal.SIGCHLD):
            if signum != signal.SIGHUP or signal.getsignal(signum) != signal.SIG_IGN:  # As under `nohup`.
                signal.signal(signum, lambda *_: None)  # Its number arrives through `_signals`.

    def run(self) -> int:
        """Return the exit status."""
        try:
            while not self._stopping or any(slot.process for slot in self._slots):
                self._wait(min(self._do_what_is_due(), self._check_at))
        finally:
            self._run_folder.close()
        for file in () if self._gave_up else self._plan.files:  # A pid file that stays shows a crash.
            with contextlib.suppress(OSError):
                file.unlink()
        return self._status

    def _do_what_is_due(self) -> float:
        """Return when the next thing is."""
        now = time.monotonic()
        if now >= self._kill_at:
            self._plan.error_log.write("The server did not stop when it was told to, so it is killed")
            self._signal_all(signal.SIGKILL)
            self._kill_at = math.inf
        if now >= self._check_at:
            self._check_at = now + 1
            self._kill_frozen()
        if self._stopping:
            return self._kill_at
        for slot in self._slots:
            if slot.process is None and now >= slot.start_at:
                self._start(slot)
        return min((slot.start_at for slot in self._slots if slot.process is None), default=math.inf)

    def _kill_frozen(self) -> None:
        """Only a second in which another process ran counts, so a pause of the whole server kills nothing."""
        running = [slot for slot in self._slots if slot.has_run()]
        for slot in self._slots:
            slot.frozen_s = 0 if slot in running else slot.frozen_s + bool(running)
            if slot.process and slot.frozen_s >= FROZEN_AFTER_S:
                slot.frozen_s = 0
                how = f"has stood still for {FROZEN_AFTER_S} s while the others ran"
                self._plan.error_log.write(f"Server process {slot.index} {how}, so it is killed")
                slot.killed_for = f"process {slot.index} {how}, and was killed"
                os.kill(slot.process.pid, signal.SIGKILL)

    def _start(self, slot: _Slot) -> None:
        if not self._run_folder.path.is_dir():
            self._run_folder.close()
            self._run_folder = LockedFolder(Path(tempfile.gettempdir()), _RUN_FOLDER)
        slot.sock, theirs = socket.socketpair()
        slot.sock.setblocking(False)
        slot.news, slot.killed_for, slot.start_at = b"", "", time.monotonic()
        descriptors = self._plan_fd, theirs.fileno(), self._lifelines[slot.index]
        arguments = map(str, (slot.index, *descriptors))
        signal.pthread_sigmask(signal.SIG_BLOCK, HANDLED_SIGNALS)
        with theirs:
            slot.process = subprocess.Popen(
                [sys.executable, "-P", "-u", "-m", "app.cli.supervised", *arguments],
                pass_fds=[*descriptors, self._plan.tally_fd, *self._plan.sockets.values()],
                env=os.environ | {"RELIGHT_RUN_DIR": os.fspath(self._run_folder.path)},
            )
        signal.pthread_sigmask(signal.SIG_UNBLOCK, HANDLED_SIGNALS)

    def _wait(self, until: float) -> None:
        timeout_s = None if math.isinf(until) else max(0.0, until - time.monotonic())
        ready = wait([self._signals, *(slot.sock for slot in self._slots if slot.sock)], timeout_s)
        for slot in self._slots:
            self._listen_to(slot)
        signals = self._signals.recv(256) if self._signals in ready else b""
        for signum in signals:  # These come first: a server that got the same one is not to start again.
            if signum != signal.SIGCHLD:
                self._stop(signum)
        self._reap()

    def _listen_to(self, slot: _Slot) -> None:
        if slot.sock is None:
            return
        try:
            told = slot.sock.recv(4096)
        except BlockingIOError:
            return
        except OSError:
            told = b""
        slot.heartbeats += told.count(ALIVE)
        slot.news += told.replace(ALIVE, b"")
        if not told:
            self._hang_up(slot)
        elif MEETING in told:
            self._link_to_others(slot.index, slot.sock)
        if all(OPENED in each.news for each in self._slots):
            self._announce()

    def _link_to_others(self, index: int, sock: socket.socket) -> None:
        """Each two processes share a socket pair, which has no name that anyone else could connect to."""
        for other in self._slots:
            if other.index != index and other.sock and MEETING in other.news:
                ours, theirs = self._links[index, other.index] = socket.socketpair()
                with contextlib.suppress(OSError):  # One of them has just died.
                    socket.send_fds(sock, [bytes([other.index])], [ours.fileno()])
                    socket.send_fds(other.sock, [bytes([index])], [theirs.fileno()])

    def _hang_up(self, slot: _Slot) -> None:
        for pair in [pair for pair in self._links if slot.index in pair]:
            for end in self._links.pop(pair):
                end.close()
        if slot.sock:
            slot.sock.close()
        slot.sock = None

    def _reap(self) -> None:
        """As a container's first process we also inherit every orphan."""
        with contextlib.suppress(ChildProcessError):
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                for slot in self._slots:
                    if slot.process and slot.process.pid == ended[0]:
                        code = slot.process.returncode = os.waitstatus_to_exitcode(ended[1])
                        self._listen_to(slot)
                        self._hang_up(slot)
                        slot.process = None
                        how, frozen = slot.killed_for or _how(code), bool(slot.killed_for)
                        note_exit(self._run_folder.path, ended[0], code, how, frozen=frozen)
                        self._ended(slot, code)

    def _ended(self, slot: _Slot, code: int) -> None:
        status, meant_it = 128 - code if code < 0 else code, LEAVING in slot.news
        # Starting again cannot mend a mistake in the configuration.
        refused = not slot.deaths and code > 0 and (meant_it or OPENED not in slot.news)
        if self._stopping or refused or (meant_it and code == 0):
            return self._finish(status)
        slot.deaths = 1 if time.monotonic() - slot.start_at > STEADY_AFTER_S else slot.deaths + 1
        who = "The server" if len(self._slots) == 1 else f"Server process {slot.index}"
        how = _how(code)
        if slot.deaths > len(RESTART_DELAYS_S):
            self._plan.error_log.write(f"{who} {how}. After {slot.deaths} in a row, relight exits")
            self._gave_up = True
            return self._finish(status or 1)
        delay_s = RESTART_DELAYS_S[slot.deaths - 1]
        slot.start_at = time.monotonic() + delay_s
        when = f"in {delay_s} s" if delay_s else "now"
        return self._plan.error_log.write(f"{who} {how}, and starts again {when}")

    def _finish(self, status: int) -> None:
        self._status = self._status or status
        if not self._stopping:
            self._stop(signal.SIGTERM)

    def _stop(self, signum: int) -> None:
        if not self._stopping:
            for descriptor in self._plan.sockets.values():
                os.close(descriptor)  # New connections are refused once the server closes its own.
            self._stopping = True
            self._kill_at = time.monotonic() + self._plan.shutdown_timeout_s + EXIT_GRACE_S
            signum = signal.SIGTERM
        elif signum in (signal.SIGINT, HURRY):  # A second Ctrl+C.
            signum = HURRY
            self._kill_at = min(self._kill_at, time.monotonic() + EXIT_GRACE_S)
        self._signal_all(signum)

    def _signal_all(self, signum: int) -> None:
        for slot in self._slots:
            if slot.process:
                os.kill(slot.process.pid, signum)  # `send_signal` would reap it behind our back.

    def _announce(self) -> None:
        if self._started_line and STARTED in self._slots[0].news:
            with contextlib.suppress(OSError):
                os.write(1, f"{self._started_line}\n".encode())
            self._started_line = ""
        if self._ready_fd:
            with contextlib.suppress(OSError), open(self._ready_fd, "wb", buffering=0) as pipe:
                pipe.write(OPENED)
            self._ready_fd = None


def _how(code: int) -> str:
    if code < 0:
        return f"was ended by signal {-code} ({signal.strsignal(-code)})"
    return f"exited with status {code}"
