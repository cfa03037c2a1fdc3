"""The folder that a server process holds while it runs, and removes when it stops.

So one that is there and not locked shows a crash, whoever survived it. The crash monitor and the supervisor
add what they know, and `app/failures/crashes.py` moves that into the store of failures.
"""

import contextlib
import errno
import json
import os
import signal
from collections.abc import Iterator, Sequence
from pathlib import Path

from app.supervision.folders import LockedFolder

LIVES = Path("failures", "running")  # In the state folder.
PREFIX = "server-"
MONITOR_LOCK = "monitor.lock"  # It is held for as long as the monitor may still write.
END = "end.json"  # From the monitor, with a file `requests-N` for each batch that it could keep.
EXIT = "exit.json"  # From the supervisor.
VERSIONS = "versions.json"  # From the server.


@contextlib.contextmanager
def living(state_dir: Path, run_dir: Path | None) -> Iterator[Path | None]:
    """The supervisor's folder stands in for a state folder that is read-only. None if there is nowhere."""
    with contextlib.ExitStack() as stack:
        folder = _new_folder([state_dir, *filter(None, [run_dir])])
        if folder:
            stack.callback(folder.close)
        if folder and run_dir:
            with contextlib.suppress(OSError):
                (link := run_dir / f"{PREFIX}{os.getpid()}").symlink_to(folder.path)
                stack.callback(link.unlink, missing_ok=True)
        yield folder.path if folder else None


def _new_folder(bases: Sequence[Path]) -> LockedFolder | None:
    for base in bases:
        try:
            for folder in base, base / LIVES.parent, base / LIVES:
                folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            return LockedFolder(base / LIVES, PREFIX)
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT):  # That passes, and earlier failures are there.
                return None
    return None


def leave(folder: Path, name: str, data: bytes) -> None:
    """Add a file to it, if the disk allows."""
    with contextlib.suppress(OSError):
        (folder / name).touch(mode=0o600)
        (folder / name).write_bytes(data)


def note_exit(run_dir: Path, pid: int, code: int, how: str, *, frozen: bool) -> None:
    """For the supervisor, which alone sees a process's exit status."""
    link = run_dir / f"{PREFIX}{pid}"
    name = next((known.name for known in signal.Signals if known == -code), "Exit")
    kind = {"kind": "freeze", "type": "Frozen"} if frozen else {"kind": "crash", "type": name}
    leave(link, EXIT, json.dumps(kind | {"what": how}).encode())
    with contextlib.suppress(OSError):
        link.unlink()
