"""The files that `--export` and `--test` write."""

import ast
import json
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from app.cli.replay import exported
from app.cli.replay.case import NotTried
from app.cli.replay.exported import Exported
from app.cli.replay.target import Choices, Target
from app.config.settings import ModelSettings
from tests.app.cli.commands import relight, write
from tests.app.cli.replay.support import FAULTY, FIXED
from tests.support.server import TIMEOUT_S

FIXTURE = Path(__file__).with_name("fixtures") / "format-1.replay"


def rewritten(folder, members=None, **document):
    """The fixture, with other members or another `failure.json`."""
    with (
        zipfile.ZipFile(FIXTURE) as old,
        zipfile.ZipFile(folder / "x.replay", "w", zipfile.ZIP_DEFLATED) as new,
    ):
        found = json.loads(old.read("failure.json"))
        found["failure"]["origin"] |= document.pop("origin", {})
        contents = {name: old.read(name) for name in old.namelist()}
        for name, data in (
            contents | {"failure.json": json.dumps(found | document)} | (members or {})
        ).items():
            new.writestr(name, data)
    return folder / "x.replay"


def test_an_export_holds_no_secret_and_replays_elsewhere_only_with_the_code_chosen(failed, tmp_path):
    file = tmp_path / "bug.replay"
    done = failed.invoke(failed.ids["segfault"], "--export", file)
    assert done.exit_code == 0 and "Left out: .env (hidden)" in done.stderr, done
    with zipfile.ZipFile(file) as outer, zipfile.ZipFile(outer.open("model")) as model:
        assert sorted(model.namelist()) == ["MAR-INF/MANIFEST.json", "handler.py", "labels.txt"]
        assert b"hunter2" not in outer.read("requests") + outer.read("failure.json")
    assert file.stat().st_mode & 0o77 == 0
    done = relight("replay", "bug.replay", cwd=tmp_path)
    assert done.returncode == 2 and "  relight replay bug.replay --trust\n" in done.stderr
    done = relight("replay", "bug.replay", "--trust", cwd=tmp_path)
    assert done.returncode == 1 and "the same failure" in done.stdout and "differ" not in done.stdout, done


def test_nothing_is_overwritten_unasked(failed, tmp_path):
    (file := tmp_path / "taken").write_text("mine")
    for flag in "--export", "--test":
        done = failed.invoke(failed.ids["raise"], flag, file)
        assert done.exit_code == 2 and "--force" in done.stderr and file.read_text() == "mine"
    assert failed.invoke(failed.ids["together"], "--export", file, "--force").exit_code == 0
    assert len(Exported.read(file).case.batches[0].requests) == 3


def test_a_file_of_the_first_format_replays_without_its_original_path(tmp_path):
    done = relight("replay", FIXTURE, "--trust", cwd=tmp_path)
    assert done.returncode == 1 and "the same failure" in done.stdout, done
    assert list(tmp_path.iterdir()) == []


def test_an_untrusted_file_chooses_no_code(tmp_path):
    hostile = {
        "url": "http://localhost/m.mar",
        "handler": "os:system",
        "command": ["touch", "ran"],
        "engine": "vllm",
        "env": {"LD_PRELOAD": "x.so"},
        "trust_pickle": True,
        "warmup": ["/etc/passwd"],
        "config": {"hub": {"trust_remote_code": True}},
    }
    overrides = {"m": {"1.0": {"trust_pickle": True, "batch_size": 2}}}
    server = {"install_py_dep_per_model": True, "default_service_handler": "os", "model_overrides": overrides}
    settings = hostile | {"name": "m", "version": "1.0", "response_timeout": 3}
    case = Exported.read(rewritten(tmp_path, origin={"settings": settings, "server": server})).case
    target = Target.of(case, Choices(model=ModelSettings(url="/mine")), trusted=False)
    assert target.model == {
        "name": "m",
        "version": "1.0",
        "response_timeout": 3,
        "url": "/mine",
        "device": "cpu",
    }
    assert target.server == {"model_overrides": {"m": {"1.0": {"batch_size": 2}}}}
    assert "Only --trust applies the file's config, " in target.notes[0]


@pytest.mark.parametrize(
    ("change", "said"),
    [
        ({"format": 2}, "has format 2, and this relight reads 1"),
        ({"members": {"failure.json": "[" * 100_000}}, "is damaged"),
        ({"members": {"failure.json": " " * (exported.MAX_DOCUMENT_BYTES + 1)}}, "more than 1,048,576 bytes"),
        ({"members": {"requests": b"\x80\x04cos\nsystem\n."}}, "is damaged"),
        ({"failure": {}}, "failure.id: Field required"),
    ],
    ids=["newer", "deep", "large", "pickle", "empty"],
)
def test_a_bad_file_is_refused_with_its_fault(tmp_path, change, said):
    with pytest.raises(NotTried, match=said):
        Exported.read(rewritten(tmp_path, **change))


def test_a_models_path_cannot_leave_its_folder(tmp_path):
    with zipfile.ZipFile(tmp_path / "model.zip", "w") as model:
        model.writestr("../../escaped.py", "")
    file = Exported.read(rewritten(tmp_path, {"model": (tmp_path / "model.zip").read_bytes()}))
    (tmp_path / "inner").mkdir()
    with pytest.raises(NotTried, match="leads outside"):
        file.trusted(tmp_path / "inner")
    assert not list(tmp_path.rglob("escaped.py"))


@pytest.mark.slow
def test_written_tests_fail_while_the_fault_is_there_and_pass_once_it_is_fixed(failed, tmp_path, monkeypatch):
    def run_pytest():
        command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "tests"]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=TIMEOUT_S).stdout

    shutil.copytree(failed.home / "models/broken", tmp_path / "broken")
    write(tmp_path, {"faulty/handler.py": FAULTY})
    monkeypatch.chdir(tmp_path)
    for name in "raise", "hang", "segfault", "broken":
        model = "broken" if name == "broken" else "faulty"
        flags = "--test", f"tests/test_{name}.py", "--model", model
        assert failed.invoke(failed.ids[name], *flags).exit_code == 0
    output = run_pytest()
    assert "4 failed" in output and "SIGSEGV" in output and "time.sleep(600)" in output, output
    write(tmp_path, {"faulty/handler.py": FIXED, "broken/handler.py": FIXED})
    assert "4 passed" in run_pytest()


def test_a_written_test_names_the_models_that_the_handler_calls(failed, tmp_path):
    assert failed.invoke(failed.ids["call"], "--test", tmp_path / "test_it.py").exit_code == 0
    assert f"models={{'fine': '{failed.home}/models/fine'}}" in (tmp_path / "test_it.py").read_text()


def test_a_requests_text_stays_text_in_a_written_test(failed, tmp_path):
    assert failed.invoke(failed.ids["raise"], "--test", tmp_path / "test_it.py").exit_code == 0
    tree = ast.parse(source := (tmp_path / "test_it.py").read_text())
    called = {ast.unparse(node.func) for node in ast.walk(tree) if isinstance(node, ast.Call)}
    assert called == {"Client", "client.send", "Request", "Field"}
    assert "os._exit(7)" in source and "\x1b" not in source and "hunter2" not in source
