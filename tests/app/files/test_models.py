"""Real handlers of every kind, here and in a server."""

import ssl
import textwrap

import anyio
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from app.config.address import Address
from app.config.settings import ModelSettings
from app.files.errors import Refused, Stopped
from app.files.inputs import Reading
from app.files.local import LocalModel
from app.files.model import ONE_AT_A_TIME
from app.files.remote import RemoteModel
from tests.app.cli.commands import Serve, write
from tests.app.files.support import local, read_lines, score, settings_in, write_lines
from tests.support.server import free_port

HANDLERS = {
    "typed": """
        def predict(code: str, price: float, count: int = 1, unit: str = ""):
            return f"{code} {price * count}{unit}"
    """,
    "texts": "def predict(texts: list[str]):\n    return [len(text) for text in texts]",
    "plain": "def predict(batch):\n    return batch",
    "classic": "def handle(data, context):\n    return data and [{'got': repr(row['body'])} for row in data]",
    "upload": """
        import relight

        def predict(file: relight.Upload, note: str = ""):
            yield {"name": file.filename, "type": file.content_type}
            yield {"size": len(file.data), "note": note}
    """,
    "picky": """
        def predict(batch):
            if "bad" in batch:
                raise ValueError("a bad row")
            return [len(batch)] * len(batch)
    """,
}
FAULTY = """
    import ctypes, os, pathlib, time

    {prefix}def predict(batch):
        with open(pathlib.Path(__file__).with_name("calls.log"), "a") as calls:
            print(*batch, file=calls)
        if "raise" in batch:
            raise ValueError("a bad row")
        if "exit" in batch:
            os._exit(3)
        if "segfault" in batch:
            ctypes.string_at(0)
        if "hang" in batch:
            time.sleep(60)
        return batch
"""
CAUSES = {
    "raise": "ValueError: a bad row",
    "exit": "code 3",
    "segfault": "SIGSEGV",
    "hang": "responseTimeout",
}
PRICES = "\ufeffPrices;;;\r\nid;code;price;count\r\na;007;1.000,5;\r\nb;;1,5;2\r\nc;x;;1\r\n"
PICTURES = {"file": [{"bytes": b"\xff\0", "path": "a.png"}], "note": ["hi"]}
# A handler, its input, the options, and each row's output or a part of its error.
CASES = {
    "a spreadsheet": (
        "typed",
        {"in.csv": PRICES},
        {"keep": ["id"], "parameters": {"unit": "€"}},
        ["007 1000.5€", " 3.0€", "price: Field required"],
    ),
    "a lone column": ("texts", {"in.csv": "id,Review\n1,abc\n"}, {"keep": ["id"]}, [3]),
    "rows that differ": (
        "texts",
        {"in.jsonl": '{"text": "a"}\n{"text": "ab", "id": 1}\n{"text": "a", "x": 1}\n"abc"\n'},
        {"keep": ["id"]},
        [1, 2, "parameter 'x'", 3],
    ),
    "one column": ("classic", {"in.csv": "id,text\n1,007\n"}, {"columns": ["text"]}, [{"got": "'007'"}]),
    "any JSON": ("plain", {"in.jsonl": '"a"\n[1]\n{"b": 2}\n{\n'}, {}, ["a", [1], {"b": 2}, "not JSON"]),
    "a folder": (
        "upload",
        {"in/a.txt": "abc"},
        {},
        [[{"name": "a.txt", "type": "text/plain"}, {"size": 3, "note": ""}]],
    ),
    "binary columns": (
        "upload",
        {"in.parquet": PICTURES},
        {},
        [[{"name": "file", "type": "application/octet-stream"}, {"size": 2, "note": "hi"}]],
    ),
}


@pytest.fixture(scope="module")
def served():
    files = {f"{name}.py": source for name, source in HANDLERS.items()}
    with Serve(
        *files, "--batch-size", "4", files=files, settings={"inference_key": "k" * 32, "job_queue_size": 6}
    ) as server:
        yield server


def remote(port, name, key="k" * 32, *, may_repeat=False):
    address = Address.parse(f"127.0.0.1:{port}")
    return RemoteModel(address, name, key, ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT), may_repeat=may_repeat)


@pytest.mark.parametrize("where", ["here", "in a server"])
@pytest.mark.parametrize("case", CASES)
def test_each_kind_of_handler_gets_its_rows(tmp_path, request, case, where):
    handler, files, options, expected = CASES[case]
    ((name, content),) = files.items()
    if name.endswith(".parquet"):
        pq.write_table(pa.table(content), tmp_path / name)
    else:
        write(tmp_path, files)
    if where == "here":
        model = local(tmp_path, HANDLERS[handler])
    else:
        model = remote(request.getfixturevalue("served").port, handler)
    score(model, tmp_path / name.partition("/")[0], target := tmp_path / "out.jsonl", **options)
    for row, wanted in zip(read_lines(target), expected, strict=True):
        assert wanted in row["error"] if "error" in row else row["output"] == wanted
    assert not (tmp_path / ".state").exists()


@pytest.mark.parametrize(
    ("prefix", "may_repeat", "faults"),
    [
        ("", None, ["raise", "exit"]),
        ("", True, list(CAUSES)),
        ("async ", None, ["exit"]),
        ("async ", True, ["exit"]),
    ],
)
def test_a_bad_row_fails_alone_and_runs_twice_only_if_allowed(tmp_path, prefix, may_repeat, faults):
    rows = [row for fault in faults for row in (f"before-{fault}", fault, f"after-{fault}")]
    options = {"batch_size": 3, "split_failed_batches": may_repeat, "response_timeout": 1}
    model = local(tmp_path, FAULTY.format(prefix=prefix), **options)
    run = score(model, write_lines(tmp_path / "in.jsonl", rows), target := tmp_path / "out.jsonl")
    for row, scored in zip(rows, read_lines(target), strict=True):
        assert CAUSES[row] in scored["error"] if row in CAUSES else scored["output"] == row
    calls = (tmp_path / "calls.log").read_text().splitlines()
    assert len(calls[0].split()) == 3 if may_repeat else calls == rows
    assert (ONE_AT_A_TIME in run.told) == (not may_repeat)


@pytest.mark.parametrize("may_repeat", [False, True])
def test_a_bad_row_fails_alone_in_a_server_whose_queue_is_too_short(served, tmp_path, may_repeat):
    rows = ["bad" if n == 9 else "good" for n in range(30)]
    source, target = write_lines(tmp_path / "in.jsonl", rows), tmp_path / "out.jsonl"
    score(remote(served.port, "picky", may_repeat=may_repeat), source, target)
    scored = read_lines(target)
    assert [row["index"] for row in scored if "error" in row] == [9]
    assert (max(row.get("output", 0) for row in scored) > 1) == may_repeat


def test_a_server_that_cannot_be_used_stops_the_run_with_the_cause(served, tmp_path):
    source = write_lines(tmp_path / "in.jsonl", ["a"])
    for model, cause in [
        (remote(served.port, "plain", key=""), "401.*--key"),
        (remote(served.port, "absent"), "404.*relight models"),
        (remote(served.port, "plain/2.0"), "no version 2.0"),
        (remote(free_port(), "plain"), "No server answers"),
    ]:
        with pytest.raises(Stopped, match=cause):
            score(model, source, tmp_path / "out.jsonl")
    assert list(tmp_path.iterdir()) == [source]


def test_columns_that_do_not_fit_are_refused_with_what_to_add(served, tmp_path):
    (source := tmp_path / "in.csv").write_text("id,review\n1,abc\n")
    with pytest.raises(Refused, match="as in: --column review --keep id"):
        score(remote(served.port, "texts"), source, tmp_path / "out.jsonl")
    with pytest.raises(Refused, match="no column 'text'; its columns are 'id', 'review'"):
        score(remote(served.port, "texts"), source, tmp_path / "out.jsonl", columns=["text"])
    assert list(tmp_path.iterdir()) == [source]


def test_a_comma_in_a_number_is_not_misread(served, tmp_path):
    (source := tmp_path / "in.csv").write_text('code,price\na,"1,500"\n')
    score(remote(served.port, "typed"), source, tmp_path / "a.jsonl")
    score(remote(served.port, "typed"), source, tmp_path / "b.jsonl", reading=Reading(decimal=","))
    assert "--decimal ," in read_lines(tmp_path / "a.jsonl")[0]["error"]
    assert read_lines(tmp_path / "b.jsonl")[0]["output"] == "a 1.5"


@pytest.mark.parametrize("as_folder", [False, True])
def test_a_model_is_known_by_the_files_that_it_reads(tmp_path, as_folder):
    source = """
        import helper

        def predict(batch):
            labels = open("labels.txt").read()
            open("seen.txt", "w").write(labels)
    """
    files = {
        "handler.py": textwrap.dedent(source),
        "helper.py": "",
        "labels.txt": "",
        "seen.txt": "",
        "a.log": "",
    }
    write(tmp_path, files)
    declared = (
        ModelSettings(url=str(tmp_path)) if as_folder else ModelSettings(handler=f"{tmp_path}/handler.py")
    )

    async def identify():
        async with (model := LocalModel(settings_in(tmp_path), declared)).running():
            return await model.identify(lambda file: False)

    before = anyio.run(identify)
    write(tmp_path, {name: f"{text}\n# Edited." for name, text in files.items()})
    changed = {name for name, fact in anyio.run(identify).items() if before[name] != fact}
    assert changed == {"its file handler.py", "its file helper.py", "its file labels.txt"}
