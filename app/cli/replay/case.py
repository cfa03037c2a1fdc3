"""One failure with its requests, whether it comes from the state folder or from a file."""

import dataclasses
import re
from dataclasses import dataclass
from pathlib import Path

from app.failures.kept import Kept
from app.failures.origin import Origin
from app.failures.store import NotFound, Store
from app.failures.stored import StoredFailure
from workers.failures import Failure, summarise

PASSED, FAILED, NOT_TRIED = 0, 1, 2  # The exit statuses.

# In a child, what took the whole server down or held it up is a worker's death or its timeout.
_IN_A_CHILD = {"crash": "death", "freeze": "timeout", "stall": "timeout"}
_KEEP = "keep_failed_requests = true, for the model or the server, keeps the next one"


class NotTried(Exception):
    """The failure cannot be replayed. The message says why, and what to do."""


class NotKept(NotTried):
    pass


@dataclass(frozen=True)
class Case:
    failure: StoredFailure
    origin: Origin
    batches: list[Kept]  # Of its repeats, the latest first. A failed load has one with no requests.

    @classmethod
    def from_store(cls, store: Store, name: str, *, every_repeat: bool = False) -> "Case":
        """Raises NotTried and StoreError."""
        failure = store.get(name)
        if failure.origin is None:
            unopened = "The model's files could not be opened; `relight check TARGET` tries that again"
            raise NotKept(unopened if failure.kind == "load" else "It is not known which model caused it")
        try:
            batches = [Kept([])] if failure.kind == "load" else [store.kept(name)]
        except NotFound as error:
            why = str(error).rstrip(".")
            remedy = "" if failure.kept or "keep_failed_requests" in why else f". {_KEEP}"
            raise NotKept(f"Its request is not kept. {why}{remedy}") from None
        if every_repeat and failure.kind != "load":
            batches = list({_content(each): each for each in store.all_kept(failure.id)}.values()) or batches
        return cls(failure, failure.origin, batches)

    def is_repeated_by(self, new: Failure) -> bool:
        """The statement is compared, and not its line's number, which an edit elsewhere moves."""
        old = self.failure
        if _IN_A_CHILD.get(old.kind, old.kind) != new.kind:
            return False
        if old.kind not in _IN_A_CHILD and old.type != new.type:
            return False
        if not (old.location and new.location):
            return new.kind in ("timeout", "death") or old.location == new.location
        before, now = _statement(old.location, old.traceback), _statement(new.location, new.traceback)
        if not (before and now):
            return Path(old.location).name == Path(new.location).name
        if new.type == "Timeout" or not (before[1] and now[1]):  # A loop may be caught on any of its lines.
            return before[0] == now[0]
        return before == now


def summary(failure: Failure | StoredFailure, folder: Path | str = "") -> str:
    """Its place is given within `folder`, which for an archive is a temporary one."""
    return summarise(failure.type, failure.message, within(failure.location, folder))


def within(text: str, folder: Path | str) -> str:
    return text.replace(f"{folder}/", "") if folder else text


def _statement(location: str, traceback: str) -> tuple[str, str] | None:
    """The function and the source of that line, as the traceback shows them."""
    file, _, line = location.rpartition(":")
    frame = re.escape(f'File "{file}", line {line}, in ')
    found: list[tuple[str, str]] = re.findall(rf"{frame}(.+)(?:\n    (.+))?", traceback)
    return found[-1] if found else None


def _content(kept: Kept) -> str:
    return repr([dataclasses.replace(request, id="") for request in kept.requests])
