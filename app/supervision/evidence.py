"""What a server's end leaves for the next start, in the state folder or failing that the supervisor's."""

import contextlib
import json
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

_LAST_END = "last-end.json"


class Suspect(NamedTuple):
    identity: str
    label: str
    stack: str
    threads: Sequence[int] = ()


class End(NamedTuple):
    what: str  # It follows the words "The server".
    suspects: list[Suspect]
    certain: bool = True  # If not, the suspects are kept out of threads by the next server only.
    stacks: str = ""  # Every thread's, when there is no suspect.


def prepare(folders: Sequence[Path]) -> None:
    """Say now, and not after a crash, if there is nowhere to write."""
    try:
        folders[-1].mkdir(mode=0o700, parents=True, exist_ok=True)
        with contextlib.suppress(OSError):
            folders[0].mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError as error:
        logging.getLogger("relight").warning("A crash could not be explained at the next start: %s", error)


def record(end: End, folders: Sequence[Path]) -> None:
    for folder in folders:
        with contextlib.suppress(OSError):
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            for identity, label, stack, _ in end.suspects if end.certain else ():
                (folder / f"suspect-{identity}").write_text(f"{label}\n{end.what}\n{stack}", "utf-8")
            (folder / _LAST_END).write_text(json.dumps(end))
            return


def take_last_end(folders: Sequence[Path]) -> End | None:
    for file in (folder / _LAST_END for folder in folders):
        with contextlib.suppress(OSError, ValueError, TypeError):  # There is none, or the disk was full.
            text = file.read_bytes()
            file.unlink()
            what, suspects, *rest = json.loads(text)
            return End(what, [Suspect(*suspect) for suspect in suspects], *rest)
    return None


def is_suspect(identity: str, folders: Sequence[Path]) -> bool:
    with contextlib.suppress(OSError):
        return any((folder / f"suspect-{identity}").exists() for folder in folders)
    return False
