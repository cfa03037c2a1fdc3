"""Failures on their way to the store: grouped as they come, so that a flood takes bounded memory."""

import math
import threading
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from app.failures import store
from app.failures.credentials import MIN_QUOTED_BYTES, secrets_in, secrets_of_model, text_without
from app.failures.kept import MAX_BATCH_BYTES, Kept, size_of
from app.failures.origin import origin_of
from app.failures.quoting import without_input
from app.failures.store import KeptRow, Limits, Repeats
from app.failures.stored import Role, StoredFailure
from app.tracing.records import RequestRecord
from workers import __version__
from workers.libraries import installed_versions
from workers.messages import Headers, Request
from workers.pools.observer import Incident

MAX_HELD_BYTES = 2**27
MAX_HELD_IDS = 100_000
_IDS_OF_EACH = 20  # A failure has room for these, whatever the others take.
_UUID_CHARS = 36

OFF = "The request was not kept, since keep_failed_requests is off"
NO_REQUEST = "No request was in hand"
BEHIND = "The request was not kept, since failures came faster than they could be written"
UNCHECKED = "The text was not stored, since it could not be checked for its input. The log has it"


@dataclass
class _Group:
    first_time: float
    latest: Incident  # Without its requests, if there was no room for them.
    count: int = 0
    request_ids: list[tuple[str, str]] = field(default_factory=list)  # The latest's, each with the client's.
    role: Role = ""
    size: int = 0  # Of the latest's requests.
    ids: deque[tuple[str, float]] = field(default_factory=deque)
    held: deque[tuple[Incident, int]] = field(default_factory=deque)  # With their sizes, the latest last.


class Pending:
    """The event loop adds, and the writer's thread takes."""

    def __init__(self) -> None:
        self.dropped = 0  # Failures of a new kind, while the most kinds were waiting.
        self._lock = threading.Lock()
        self._groups: dict[str, _Group] = {}
        self._bytes = self._ids = 0
        self._last_time = 0.0

    def add(self, incident: Incident) -> None:
        failure, requests = incident.failure, incident.requests
        # Its time is what tells one repeat from another, and one fault may be reported for several requests.
        if self._last_time - 1 < failure.time <= self._last_time:
            failure = replace(failure, time=math.nextafter(self._last_time, math.inf))
        incident, self._last_time = incident._replace(failure=failure), failure.time
        with self._lock:
            if (group := self._groups.get(failure.id)) is None:
                if len(self._groups) >= store.MAX_FAILURES:
                    self.dropped += 1
                    return
                group = self._groups[failure.id] = _Group(failure.time, incident)
            group.count += 1
            group.latest, group.size = incident._replace(requests=()), size_of(requests)
            group.request_ids = [(each.id, client_id(each.headers)) for each in requests]
            group.role = _role(incident)
            self._add_ids(group, findable(group.request_ids), failure.time)
            self._hold(group, incident, group.size + len(failure.message) + len(failure.traceback))

    def take(self, keys: Sequence[bytes], limits: Limits) -> list[Repeats]:
        """This blocks, since it reads each request."""
        with self._lock:
            groups, self._groups = self._groups, {}
            self._bytes = self._ids = 0
        return [_repeats(groups.pop(each), keys, limits) for each in list(groups)]

    def _add_ids(self, group: _Group, ids: list[str], time: float) -> None:
        group.ids += ((each, time) for each in ids)
        self._ids += len(ids)
        while len(group.ids) > (store.MAX_IDS_OF_ONE if self._ids <= MAX_HELD_IDS else _IDS_OF_EACH):
            group.ids.popleft()
            self._ids -= 1

    def _hold(self, group: _Group, incident: Incident, size: int) -> None:
        """Earlier repeats get half of the room, so that other failures still find some."""
        most = store.MAX_KEPT_OF_ONE if incident.spec.keep_failed_requests else 1
        while group.held and (len(group.held) >= most or self._bytes + size > MAX_HELD_BYTES // 2):
            self._bytes -= group.held.popleft()[1]
        if self._bytes + size <= MAX_HELD_BYTES:
            group.held.append((incident, size))
            self._bytes += size


def client_id(headers: Headers) -> str:
    return RequestRecord("", "", headers, "unused").client_id


def findable(request_ids: Sequence[tuple[str, str]]) -> list[str]:
    """A workflow's node and a shadow's copy add an ending to the id that the client was given."""
    ids = (each for ours, theirs in request_ids for each in (ours, ours[:_UUID_CHARS], theirs))
    return list(dict.fromkeys(filter(None, ids)))


def too_large(limits: Limits) -> str:
    limit = limits.batch_bytes
    setting = "" if limit == MAX_BATCH_BYTES else ", which max_failed_request_storage sets"
    return f"The request was not kept, since it or its batch is larger than {limit} bytes{setting}"


def _role(incident: Incident) -> Role:
    if not (requests := incident.requests):
        return ""
    if all(each.background for each in requests):
        return "shadow"
    if incident.spec.sequence_batching:
        return "sequence"
    return "call" if all(each.callers for each in requests) else ""


def _repeats(group: _Group, keys: Sequence[bytes], limits: Limits) -> Repeats:
    spec, failure, _, digest, device, versions = group.latest
    keys = [*keys, *secrets_of_model(spec)]
    held = [incident for incident, _ in group.held]
    requests = held[-1].requests if held else ()
    secrets = _secrets(requests, keys)
    texts = failure.message, failure.traceback
    if group.request_ids and failure.kind in ("handler", "death"):  # We word the others.
        texts = without_input(failure, requests) if requests else (UNCHECKED, "")
    kept = [row for each in held if (row := _kept_row(each, keys, limits))]
    if not group.request_ids:
        not_kept = NO_REQUEST
    elif not spec.keep_failed_requests:
        not_kept = OFF
    elif kept and kept[-1].time == failure.time:
        not_kept = ""
    else:
        not_kept = too_large(limits) if requests or group.size > MAX_BATCH_BYTES else BEHIND
    stored = StoredFailure(
        id=failure.id,
        model=spec.name,
        version=spec.version,
        kind=failure.kind,
        type=text_without(failure.type, ()),
        message=text_without(texts[0], secrets),
        traceback=text_without(texts[1], secrets),
        location=text_without(failure.location, ()),
        missing_package=failure.missing_package if failure.missing_package in texts[0] else "",
        time=failure.time,
        first_time=group.first_time,
        count=group.count,
        request_ids=[ours for ours, _ in group.request_ids],
        client_request_ids=[theirs for _, theirs in group.request_ids if theirs],
        role=group.role,
        versions=server_versions() | installed_versions(spec.site_dirs) | versions | failure.versions,
        origin=origin_of(spec, digest, device),
        not_kept=not_kept,
    )
    return Repeats(stored, list(group.ids), kept)


def _secrets(requests: Sequence[Request], keys: Sequence[bytes]) -> list[bytes]:
    return [*keys, *(secret for each in requests for secret in secrets_in(each, shortest=MIN_QUOTED_BYTES))]


def server_versions() -> dict[str, str]:
    return {"relight": __version__}


def packed(
    requests: Sequence[Request], keys: Sequence[bytes], spared: Sequence[str], limits: Limits
) -> bytes:
    """Empty if they are too large to keep."""
    limit = limits.batch_bytes
    data = Kept.of(requests, keys, spared).to_bytes() if size_of(requests) <= limit else b""
    return data if len(data) <= limit else b""


def _kept_row(incident: Incident, keys: Sequence[bytes], limits: Limits) -> KeptRow | None:
    spec, failure, requests = incident[:3]
    if not (requests and spec.keep_failed_requests):
        return None
    data = packed(requests, keys, spec.sequence_headers, limits)
    secrets = _secrets(requests, keys)
    message, traceback = (text_without(text, secrets) for text in (failure.message, failure.traceback))
    return KeptRow(failure.time, data, message, traceback) if data else None
