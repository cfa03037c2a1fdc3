"""The keeper: an engine's parent, which ends all of the engine's processes once the worker's child has gone.

The engine joins the child's process group, and the keeper stays outside it. So it survives the SIGKILL that
ends that group, and can deal with what has left the group, and with macOS, where nothing sends that signal.
"""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
import threading
from multiprocessing.connection import Connection

import psutil

from workers import host

CANNOT_RUN = 127  # The exit code that a shell gives.


def main(descriptor: int) -> None:
    """The child sends what to run, and is sent the engine's exit code."""
    child = Connection(descriptor)
    arguments, environment, cwd, group, private_folder = child.recv()
    host.adopt_orphans()
    try:
        engine = subprocess.Popen(arguments, env=environment, cwd=cwd, process_group=group)
    except OSError as error:
        with contextlib.suppress(OSError):  # The server may have gone.
            print(error, file=sys.stderr)
        _report(child, CANNOT_RUN)
    else:
        signal.signal(signal.SIGTERM, lambda *_: _pass_on_sigterm(engine.pid))
        threading.Thread(target=_reap, args=[engine.pid, child], daemon=True).start()
    child.poll(None)
    _kill_all(group)
    shutil.rmtree(private_folder, ignore_errors=True)
    os._exit(0)


def _pass_on_sigterm(engine: int) -> None:
    with contextlib.suppress(ProcessLookupError):
        os.kill(engine, signal.SIGTERM)


def _reap(engine: int, child: Connection) -> None:
    """Wait for the engine, and meanwhile for the orphans that we adopt."""
    while (ended := os.wait())[0] != engine:
        pass
    _report(child, os.waitstatus_to_exitcode(ended[1]))


def _report(child: Connection, exit_code: int) -> None:
    with contextlib.suppress(OSError):
        child.send(exit_code)


def _kill_all(group: int) -> None:
    killed: set[psutil.Process] = set()
    while found := set(psutil.Process().children(recursive=True)) - killed:  # One may fork meanwhile.
        for process in found:
            with contextlib.suppress(psutil.Error):
                process.kill()
        killed |= found
    with contextlib.suppress(OSError):  # On macOS we adopt no orphans, so only this reaches them.
        os.killpg(group, signal.SIGKILL)
