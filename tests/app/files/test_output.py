"""Each row appears once, whatever interrupts a run, and no other file is harmed."""

import datetime
import decimal
import errno
import json
import os

import anyio
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from app.cli.output.rows import Pace
from app.files import output, scoring, to_parquet, values
from app.files.errors import Refused, Stopped
from app.files.model import Answer, Busy
from tests.app.files.support import Echo, read_lines, score, write_lines

ROWS = [{"n": n} for n in range(12)]
SCORED = [{"index": n, "error": "no"} if n == 2 else {"index": n, "output": {"n": n}} for n in range(12)]


def model(stop_at=None, **options):
    async def reply(row):
        if row["n"] == stop_at:
            raise Stopped("The server has gone")
        return Answer(error="no", status=400) if row["n"] == 2 else None

    return Echo(reply, in_flight=1, **options)


@pytest.fixture
def source(tmp_path):
    return write_lines(tmp_path / "in.jsonl", ROWS)


@pytest.fixture
def target(tmp_path):
    return tmp_path / "out.jsonl"


@pytest.fixture
def partial(source, target):
    with pytest.raises(Stopped):
        score(model(stop_at=5), source, target)
    assert not target.exists()
    return target.with_name("out.jsonl.partial")


def contents(folder):
    return {file.name: (file.read_bytes(), file.stat().st_mtime_ns) for file in folder.iterdir()}


@pytest.mark.parametrize(
    ("cut", "tail", "first"), [(0, b"", 5), (1, b"", 4), (9, bytes(9) + b"}\n", 4), (127, b"", 0)]
)
def test_a_run_goes_on_after_its_last_whole_row(source, target, partial, cut, tail, first):
    partial.write_bytes(partial.read_bytes()[: -cut or None] + tail)
    run = score(again := model(), source, target)
    assert (read_lines(target), run.output.totals) == (SCORED, (12, 1))
    assert again.seen == ROWS[first:] and not partial.exists()


@pytest.mark.parametrize("name", ["out.jsonl", "out.parquet"])
def test_a_disk_that_fails_at_any_step_costs_no_row(source, tmp_path, monkeypatch, name):
    """The failing write is torn, as a full disk or a kill leaves it."""
    for step in range(99):
        (target := tmp_path / str(step) / name).parent.mkdir()
        calls = iter(range(999))

        def failing(real, step=step, calls=calls):
            def call(*arguments, **options):
                if next(calls) < step:
                    return real(*arguments, **options)
                if real.__name__ == "write":
                    real(arguments[0], arguments[1][:-3])
                raise OSError(errno.ENOSPC, "No space left on device")

            return call

        with monkeypatch.context() as patch:
            for function in "write", "link", "unlink", "ftruncate", "fsync":
                patch.setattr(output.os, function, failing(getattr(os, function)))
            try:
                score(model(), source, target)
                break
            except Stopped as error:
                assert "No space left" in str(error)
        assert score(model(), source, target).output.totals == (12, 1)
        rows = read_lines(target) if name == "out.jsonl" else pq.read_table(target).to_pylist()
        assert [{key: value for key, value in row.items() if value is not None} for row in rows] == SCORED
        assert sorted(os.listdir(target.parent)) == [f".{name}.run", name]
    assert 12 < step < 98


def test_a_finished_run_changes_nothing(source, target, tmp_path):
    score(model(), source, target)
    before = contents(tmp_path)
    run = score(again := model(), source, target)
    assert (run.was_finished, run.output.totals, again.seen) == (True, (12, 1), [])
    assert contents(tmp_path) == before
    target.unlink()
    assert score(model(version="2"), source, target).output.totals == (12, 1)


@pytest.mark.parametrize("finished", [False, True])
def test_a_changed_run_is_refused(source, target, partial, tmp_path, finished):
    if finished:
        score(model(), source, target)
    other = write_lines(tmp_path / "other.jsonl", [*ROWS[:-1], {"n": 99}])
    before = contents(tmp_path)
    with pytest.raises(Refused, match="The input changed"):
        score(model(), other, target)
    with pytest.raises(Refused, match=r"The model changed .*its version"):
        score(model(version="2"), source, target)
    with pytest.raises(Refused, match=r"The options changed .*--keep"):
        score(model(), source, target, keep=["n"])
    assert contents(tmp_path) == before


def test_an_input_that_changes_during_the_run_gives_no_output(source, target):
    async def edit(row):
        write_lines(source, reversed(ROWS))

    with pytest.raises(Refused, match="changed during the run"):
        score(Echo(edit), source, target)
    assert not target.exists()


@pytest.mark.parametrize("name", ["out.jsonl", "out.jsonl.partial", ".out.jsonl.run"])
@pytest.mark.parametrize("after_a_run", [False, True])
def test_another_file_is_never_overwritten(source, target, tmp_path, name, after_a_run):
    if after_a_run:
        score(model(), source, target)
        target.unlink()
    (tmp_path / name).write_text("mine\n")
    before = contents(tmp_path)
    with pytest.raises(Refused, match="Move it"):
        score(model(), source, target)
    with pytest.raises(Refused, match="is the input"):
        score(model(), source, source)
    assert contents(tmp_path) == before


def test_a_second_run_is_refused_and_a_file_that_appears_meanwhile_stays(source, target):
    async def meddle(row):
        if row["n"] == 0:
            with pytest.raises(Refused, match="Another run"):
                await anyio.to_thread.run_sync(score, model(), source, target)
            target.write_text("mine")

    with pytest.raises(Refused, match="is not what this run wrote"):
        score(Echo(meddle), source, target)
    assert target.read_text() == "mine"


def test_a_slow_row_holds_back_a_bounded_number_and_keeps_its_place(tmp_path, target):
    rows, seen_meanwhile = [{"n": n} for n in range(2000)], []

    async def first_is_slow(row):
        while row["n"] == 0 and seen_meanwhile[-1:] != [len(slow.seen)]:
            seen_meanwhile.append(len(slow.seen))
            await anyio.wait_all_tasks_blocked()

    score(slow := Echo(first_is_slow), write_lines(tmp_path / "in.jsonl", rows), target)
    assert 4 < seen_meanwhile[-1] <= 4 * 4 + 2 * scoring.CHUNK_ROWS
    assert [row["output"] for row in read_lines(target)] == rows


def test_a_busy_model_is_waited_for_within_a_bound(source, target):
    refusals = [Busy("full"), Busy("full")]

    async def reply(row):
        if row["n"] == 1 and refusals:
            raise refusals.pop()
        if row["n"] == 7:
            raise Busy("It failed to load")

    with pytest.raises(Stopped, match=r"no row for 0\.5 s. It failed to load"):
        score(Echo(reply), source, target, patience_s=0.5)
    run = score(Echo(), source, target)
    assert (run.resumed_at, run.output.totals) == (7, (12, 0))


def test_the_user_hears_early_if_every_row_fails(source, target):
    async def fail(row):
        return Answer(error="TypeError", status=503)

    told = score(Echo(fail), source, target).told
    assert told[0] == "Row 0 failed: TypeError" and "add --column n" in told[1] and len(told) == 2


def test_carried_columns_keep_their_digits_and_clash_with_nothing(tmp_path, target):
    (source := tmp_path / "in.jsonl").write_text('{"index": 1.10, "input_index": NaN, "x": [1e400, NaN]}\n')
    score(
        echo := Echo(lambda _: anyio.lowlevel.checkpoint()),
        source,
        target,
        keep=["index,input_index"],
        columns=["y=index"],
    )
    assert echo.seen == [{"y": 1.1}]
    assert (
        target.read_text() == '{"index":0,"input_input_index":1.10,"input_index":null,"output":{"y":1.10}}\n'
    )


@pytest.mark.parametrize(
    ("outputs", "kind"),
    [
        ([[1, 2.5], [], None], "list<element: double>"),
        ([{"a": 1, "b": None}, {"b": "x", "a": 2}], "struct<a: int64, b: string>"),
        ([{"cat": 0.5}, {}, {"dog": 0.25}], "map<string, double ('output')>"),
        ([1, 2, "three"], None),
        ([1, True], None),
        ([0.5, 2**53 + 1], None),
        ([2**70], None),
        ([{"a": 1}, {"b": "x"}], None),
        (["a", "\ud800"], None),
        ([json.loads('{"a":' * 60 + "1" + "}" * 60)], None),
    ],
)
def test_parquet_has_a_type_for_outputs_or_else_their_json(tmp_path, monkeypatch, outputs, kind):
    monkeypatch.setattr(to_parquet, "GROUP_ROWS", 1)
    score(Echo(), write_lines(tmp_path / "in.jsonl", outputs), target := tmp_path / "out.parquet")
    column = pq.read_table(target)["output"]
    found = column.to_pylist(maps_as_pydicts="strict")
    assert str(column.type) == (kind or "string")
    assert (found if kind else list(map(json.loads, found))) == outputs


def test_parquet_columns_are_carried_with_their_types(tmp_path, monkeypatch):
    monkeypatch.setattr(to_parquet, "GROUP_ROWS", 2)
    row = {
        "at": datetime.datetime(2030, 1, 2, 3),
        "price": decimal.Decimal("1.10"),
        "raw": b"\xff",
        "x": [float("nan")],
    }
    pq.write_table(
        table := pa.Table.from_pylist([row] * 5), source := tmp_path / "in.parquet", row_group_size=3
    )

    async def binary(row):
        return Answer(*values.from_reply(b"\xfe", "image/png"))

    score(echo := Echo(binary), source, tmp_path / "out.parquet", keep=["at,price,raw"])
    scored = pq.read_table(tmp_path / "out.parquet")
    assert (
        scored.select([1, 2, 3]) == table.select([0, 1, 2]) and scored["output"].to_pylist() == [b"\xfe"] * 5
    )
    assert str(echo.seen[0]["x"]) == "[nan]"
    score(Echo(binary), source, tmp_path / "out.jsonl", keep=list(row))
    kept = {"at": "2030-01-02T03:00:00", "price": "1.10", "raw": "/w==", "x": [None]}
    assert read_lines(tmp_path / "out.jsonl")[0] == {
        "index": 0,
        **kept,
        "output": "data:image/png;base64,/g==",
    }


def test_the_time_left_follows_the_recent_rate():
    pace = Pace()
    assert pace.describe(0, 100, 0, 10_000) == "100 of 10,000 rows (1%), 0 failed"
    pace.describe(100, 200, 0, 10_000)
    assert pace.describe(200, 2200, 3, 10_000).endswith("3 failed, 20 rows/s, 6 min 30 s left")
