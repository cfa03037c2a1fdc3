"""Turns what a dead server left behind into stored failures. Whoever looks first does it."""

import contextlib
import json
import os
import shutil
import tempfile
import time
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from app.failures import pending
from app.failures.kept import Kept
from app.failures.origin import origin_of
from app.failures.store import NO_LIMITS, End, KeptRow, Limits, Repeats, Store
from app.failures.stored import StoredFailure
from app.failures.tables import Damaged, StoreError
from app.supervision import life
from app.supervision.folders import open_folder, try_lock
from workers.failures import Failure
from workers.handling.deaths import read_dump
from workers.libraries import imported_versions
from workers.spec import ModelSpec

MONITOR_WAIT_S = 2.0  # For a monitor to write what it knows, once its server has gone.
_UNSEEN = {
    "kind": "crash",
    "type": "Killed",
    "what": "ended without shutting down, and nothing saw why. The time is the last at which it ran",
}
_UNKNOWN = "The request was not kept, since the server ended before it was known which were in hand"


def open_store(state_dir: Path) -> Store:
    """For a reader with no server. It has the crashes that no server has seen, and nothing too old."""
    store = Store(state_dir)
    with contextlib.suppress(OSError):
        if store.folder.stat().st_uid != os.geteuid():  # The server could not open a file that root made.
            return _copy_with_crashes(store)
    try:
        collect(store, NO_LIMITS)
        store.expire(NO_LIMITS)
    except Damaged:
        pass  # Reading it will say so.
    except StoreError:
        return _copy_with_crashes(store)
    return store


def _copy_with_crashes(store: Store) -> Store:
    """The folder may be read-only, as a volume is that is mounted for a look."""
    copy = Store(Path(tempfile.mkdtemp(prefix="relight-failures-")))
    weakref.finalize(copy, shutil.rmtree, copy.folder.parent, ignore_errors=True)
    with contextlib.suppress(OSError, StoreError):
        if found := [_read(folder) for folder in _left_over(store)]:
            copy.folder.mkdir()
            if store.file.exists():
                shutil.copyfile(store.file, copy.file)
            for repeats, end in found:
                copy.add(repeats, NO_LIMITS, [end])
            return copy
    return store


def collect(store: Store, limits: Limits) -> list[StoredFailure]:
    """Store each crash that has not been, and return those. Raises StoreError."""
    stored = []
    for folder in _left_over(store):
        repeats, end = _read(folder)
        if end not in store.ends():  # Whoever stored it may have died before removing it.
            store.add(repeats, limits, [end])
            stored += [each.failure for each in repeats]
        shutil.rmtree(folder, ignore_errors=True)
    return stored


def describe_model(spec: ModelSpec, digest: str, limits: Limits) -> bytes:
    """What a crash's failure needs of a thread's model. The monitor hands it on unread."""
    origin = origin_of(spec, digest, "cpu")
    known = {
        "model": spec.name,
        "version": spec.version,
        "origin": origin and origin.model_dump(),
        "versions": imported_versions(),
        "role": "sequence" if spec.sequence_batching else "",
        "not_kept": pending.too_large(limits) if spec.keep_failed_requests else pending.OFF,
    }
    about = {"failure": known, "digest": digest, "folder": str(spec.model_dir), "keep_s": limits.retention_s}
    return json.dumps(about).encode()


def _left_over(store: Store) -> Iterator[Path]:
    """The folders of dead servers. Each is locked until the next is asked for."""
    for folder in sorted((store.folder.parent / life.LIVES).glob(f"{life.PREFIX}*")):
        with contextlib.ExitStack() as stack:
            try:
                stack.callback(os.close, descriptor := open_folder(folder))
            except OSError:
                continue
            if try_lock(descriptor) and folder.exists():
                _wait_for_monitor(folder)
                yield folder


def _wait_for_monitor(folder: Path) -> None:
    with contextlib.suppress(OSError), (folder / life.MONITOR_LOCK).open("rb") as lock:
        give_up_at = time.monotonic() + MONITOR_WAIT_S
        while not try_lock(lock.fileno()) and time.monotonic() < give_up_at:
            time.sleep(0.02)


def _document(file: Path) -> dict[str, Any]:
    with contextlib.suppress(OSError, ValueError, TypeError):  # There is none, or the disk was full.
        return dict(json.loads(file.read_bytes()))
    return {}


def _read(folder: Path) -> tuple[list[Repeats], End]:
    seen, status = _document(folder / life.END), _document(folder / life.EXIT)
    # The monitor knows more of a crash or a freeze, and the supervisor of a kill.
    end: dict[str, Any] = _UNSEEN | (seen | status if seen.get("type") == "Killed" else status | seen)
    try:
        at = folder.stat().st_mtime
    except OSError:
        at = time.time()
    versions = _document(folder / life.VERSIONS)
    try:
        repeats = [_repeats(folder, end, each, at, versions) for each in end.get("suspects") or [{}]]
    except (ValueError, LookupError, TypeError, AttributeError):  # The files are damaged.
        repeats = [_repeats(folder, _UNSEEN, {}, at, {})]
    return repeats, End(at, repeats[0].failure.id, repeats[0].failure.kind)


def _repeats(
    folder: Path, end: dict[str, Any], suspect: dict[str, Any], at: float, versions: dict[str, str]
) -> Repeats:
    about = json.loads(suspect.get("about") or "{}")
    name, _, version = suspect.get("label", "").partition("/")
    known = {"model": name, "version": version, "not_kept": _UNKNOWN} | about.get("failure", {})
    model_dir = Path(about.get("folder", "/"))
    location, stack = "", end.get("stacks", "")
    if suspect.get("stack"):
        location, stack = read_dump(f"Current thread\n{suspect['stack']}", model_dir)
    message = f"The server {end['what']}"
    message += " while this model was running in a thread" if suspect else ""
    cause = Failure(kind="death", type=f"{end['kind']} {end['type']}", message=message, location=location)
    if end["kind"] == "freeze":
        cause = Failure(kind="timeout", type="Frozen", message=message, location=location, traceback=stack)
    ids = [
        (ours, pending.client_id([(b"x-request-id", theirs.encode("latin-1"))]))
        for ours, _, theirs in (line.partition(" ") for line in suspect.get("ids", ()))
    ]
    kept = _kept(folder, suspect.get("requests", ()))
    if kept or (suspect and not ids):
        known["not_kept"] = "" if kept else pending.NO_REQUEST
    failure = StoredFailure(
        **known | {"versions": versions | known.get("versions", {})},
        id=cause.identified(suspect.get("label", ""), about.get("digest", ""), model_dir).id,
        kind=end["kind"],
        type=end["type"],
        message=message.removesuffix(","),
        location=location,
        traceback=stack,
        time=at,
        first_time=at,
        request_ids=[ours for ours, _ in ids],
        client_request_ids=[theirs for _, theirs in ids if theirs],
    )
    rows = [KeptRow(at, kept, failure.message, stack, about["keep_s"])] if kept else []
    return Repeats(failure, [(each, at) for each in pending.findable(ids)], rows)


def _kept(folder: Path, names: list[str]) -> bytes:
    """Several workers of a model, or several calls of an async one, may have been at work."""
    with contextlib.suppress(OSError, ValueError):
        if batches := [Kept.from_bytes((folder / name).read_bytes()) for name in names]:
            removed = dict.fromkeys(name for batch in batches for name in batch.removed)
            return Kept([each for batch in batches for each in batch.requests], list(removed)).to_bytes()
    return b""
