"""The store, with no server."""

import shutil
import sqlite3
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import pytest

from app.failures import pending
from app.failures import store as queries
from app.failures.crashes import open_store
from app.failures.kept import Kept
from app.failures.store import End, KeptRow, Limits, NotFound, Repeats, Store
from app.failures.stored import StoredFailure
from app.failures.tables import StoreError
from workers.failures import Failure
from workers.messages import Field, InSequence, Request
from workers.pools.observer import Incident
from workers.spec import ModelSpec

LIMITS = Limits(3600, 2**20)


def repeat(name="a1b2c3", request="r1", body=None, at=None, **fields):
    at = at or time.time()
    given = {"model": "m", "version": "1.0", "kind": "handler", "type": "ValueError"} | fields
    failure = StoredFailure(id=name, time=at, first_time=at, request_ids=[request], **given)
    kept = body and Kept([Request(request, [Field("body", body)])]).to_bytes()
    return Repeats(failure, [(request, at)], [KeptRow(at, kept, "whole", "")] if body else [])


def incident(name, request, body):
    spec = ModelSpec(name="m", model_dir=Path("/m"), handler="h", keep_failed_requests=True)
    failure = Failure(kind="handler", type="ValueError", message="no", id=name)
    return Incident(spec, failure, [Request(request, [Field("body", body)])], "", "cpu", {})


def test_repeats_are_grouped_and_each_request_id_finds_its_own_request(tmp_path):
    store = Store(tmp_path)
    first, second = repeat(request="r1", body=b"one"), repeat(request="r2", body=b"two")
    store.add([second, first], LIMITS)  # As two processes may write them.
    (failure,) = store.search().failures
    assert (failure.count, failure.kept, failure.request_ids) == (2, 2, ["r2"])
    assert failure.first_time < failure.time
    assert store.get("r1") == store.get("a1b2") == failure
    assert [store.kept(name).requests[0].fields[0].data for name in ("r1", "a1b2c3")] == [b"one", b"two"]
    with pytest.raises(NotFound, match="No failure has"):
        store.get("a1")


def test_a_kept_request_comes_back_as_it_was_and_damaged_bytes_are_refused():
    fields = [Field("data", bytes(range(256)), "image/png", "é.png"), Field("empty", b"")]
    place = InSequence(b"\x80", start=True)
    request = Request("r", fields, [(b"x-a", b"\xff")], "kservev2", "explain", "a/b", place, background=True)
    data = Kept.of([request, request]).to_bytes()
    assert Kept.from_bytes(data) == Kept([request, request])
    for damaged, why in (data[:-1], "size"), (b'{"format": 2}\n', "format 2"), (b"[" * 10**5, "nested"):
        with pytest.raises(ValueError, match=why):
            Kept.from_bytes(damaged)


def test_a_flood_pushes_out_only_its_own_kind(tmp_path, monkeypatch):
    monkeypatch.setattr(queries, "MAX_FAILURES", 5)
    monkeypatch.setattr(queries, "MAX_IDS", 20)
    store, limits = Store(tmp_path), Limits(3600, 5000)
    store.add([repeat("rare", "rare-request", b"x" * 1000, model="quiet")], limits)
    store.add([repeat(f"kind-{number}", f"k{number}") for number in range(30)], limits)
    store.add([repeat("flood", f"f{number}", b"x" * 1000) for number in range(100)], limits)
    found = {each.id: (each.count, each.kept) for each in store.search().failures}
    assert found == {"flood": (100, 3), "rare": (1, 1), **{f"kind-{n}": (1, 0) for n in (27, 28, 29)}}
    assert store.kept("rare-request") and store.kept("f99")
    with pytest.raises(NotFound, match="another that met the failure flood is"):
        store.kept("f95")
    with pytest.raises(NotFound, match="No failure has"):
        store.get("f0")


def test_a_reader_removes_what_is_too_old_from_the_disk(tmp_path):
    store = Store(tmp_path)
    old = repeat(body=b"quokka", at=time.time() - 60, message="[input]")
    store.add([old, repeat("ancient", at=time.time() - queries.MAX_AGE_S - 1)], LIMITS)
    assert [each.message for each in store.search().failures] == ["whole"]
    with closing(sqlite3.connect(store.file)) as db, db:
        db.execute("UPDATE kept SET expires = 1")
    (failure,) = open_store(tmp_path).search().failures
    assert (failure.message, failure.not_kept) == ("[input]", queries.GONE)
    assert b"quokka" not in store.file.read_bytes()


def test_what_waits_for_the_disk_is_bounded_and_every_repeat_is_counted(monkeypatch):
    monkeypatch.setattr(pending, "MAX_HELD_BYTES", 10_000)
    monkeypatch.setattr(pending, "MAX_HELD_IDS", 100)
    waiting = pending.Pending()
    for number in range(1000):
        waiting.add(incident("flood", f"f{number}", b"x" * 1000))
    for name, size in ("rare", 1000), ("large", 20_000):
        waiting.add(incident(name, name, b"x" * size))
    flood, rare, large = waiting.take([], LIMITS)
    assert (flood.failure.count, len(flood.kept), flood.ids[-1][0]) == (1000, 4, "f999")
    assert len(flood.ids) <= 100 and len(rare.kept) == 1
    assert (large.failure.not_kept, large.failure.message) == (pending.BEHIND, pending.UNCHECKED)
    waiting.add(incident("rare", "r", b"x" * 1000))
    assert "larger than 500 bytes" in waiting.take([], Limits(60, 500))[0].failure.not_kept


def test_requests_that_fail_in_the_same_instant_are_told_apart(tmp_path):
    waiting, store, first = pending.Pending(), Store(tmp_path), incident("same", "r1", b"one")
    for each in first, first._replace(requests=[Request("r2", [])]):
        waiting.add(each)
    store.add(waiting.take([], LIMITS), LIMITS)
    assert [store.kept(name).requests[0].id for name in ("r1", "r2")] == ["r1", "r2"]


def test_writers_and_readers_at_once_lose_nothing(tmp_path):
    def work(number):
        Store(tmp_path).add([repeat(request=f"r{number}")], LIMITS)
        return Store(tmp_path).get(f"r{number}").count

    with ThreadPoolExecutor(4) as pool:
        assert max(pool.map(work, range(20))) == 20


def test_reading_makes_no_store(tmp_path):
    assert open_store(tmp_path).search().total == 0
    assert list(tmp_path.iterdir()) == []


def test_a_store_of_format_1_opens_and_a_newer_one_is_refused_and_left_alone(tmp_path, monkeypatch):
    monkeypatch.setattr(time, "time", lambda: 1_800_000_100.0)
    store = Store(tmp_path)
    store.folder.mkdir()
    shutil.copyfile(Path(__file__).with_name("fixtures") / "format-1.db", store.file)
    failure = open_store(tmp_path).get("order-7")
    assert (failure.label, failure.message, failure.origin.source) == ("m/1.0", "cannot read one", "m.mar")
    assert store.kept("order-7").requests == [Request("r1", [Field("body", b"one")], [(b"x-a", b"b")])]
    assert store.ends() == [End(1_800_000_001.0, "", "stop")]

    with closing(sqlite3.connect(store.file)) as db:
        db.execute("PRAGMA user_version = 2")
    before = store.file.read_bytes()
    for use in open_store(tmp_path).search, lambda: store.add([repeat()], LIMITS):
        with pytest.raises(StoreError, match="has format 2, from a newer relight"):
            use()
    assert store.file.read_bytes() == before
