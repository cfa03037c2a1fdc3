import json
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
import typer
from typer.testing import CliRunner

from app.archives.folders import is_one_model
from app.cli.pack import pack
from app.config.settings import ModelSettings, Settings
from tests.app.registry.support import resolved

ARCHIVER = Path(sys.executable).with_name("torch-model-archiver")
FILES = {
    "src/service.py": "class Helper: pass\nclass Chosen: word = 'chosen'\ndef run(data, context): pass\n",
    "src/net.py": "",
    "src/w.pt": "weights",
    "src/config.yaml": "batchSize: 4\n",
    "src/typo.yaml": "batchSise: 4",
    "src/warm.yaml": "warmup: [a/deep/x.json, absent.json]",
    "src/needs.txt": "",
    "src/a/util.py": "a",
    "src/a/deep/x.json": "{}",
    "src/a/__pycache__/util.pyc": "",
    "src/b/util.py": "b",
}


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    for name, text in FILES.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TEMP", tempfile.mkdtemp(dir=tmp_path))


def run(flags):
    app = typer.Typer()
    app.command()(pack)
    return CliRunner().invoke(app, f"--model-name m -v 2.0 {flags}".split())


def opened(path):
    """The files and the manifest of an archive, as the server finds them."""
    with resolved(ModelSettings(url=str(Path(path).resolve())), Settings()) as model:
        folder = model.spec.model_dir
        files = {str(f.relative_to(folder)): f.read_text() for f in folder.rglob("*") if f.is_file()}
    manifest = json.loads(files.pop("MAR-INF/MANIFEST.json"))
    assert manifest.pop("createdOn")
    return files, manifest


@pytest.mark.parametrize(
    ("form", "name", "handler"),
    [
        ("default", "m.mar", "src/service.py"),
        ("zip-store", "m.mar", "src/service:run"),
        ("tgz", "m.tar.gz", "image_classifier"),
        ("no-archive", "m", "src/service"),
    ],
)
def test_the_same_flags_give_what_torch_model_archiver_gives(form, name, handler):
    flags = f"--handler {handler} --serialized-file src/w.pt --model-file src/net.py -r src/needs.txt"
    flags += f" -c src/config.yaml --extra-files src/a,src/*.txt --archive-format {form} --export-path"
    Path("theirs").mkdir()
    subprocess.run([ARCHIVER, *f"--model-name m -v 2.0 {flags} theirs".split()], check=True)
    assert run(f"{flags} ours").exit_code == 0
    assert opened(f"ours/{name}") == opened(f"theirs/{name}")
    assert [path.name for path in Path("ours").iterdir()] == [name]


def test_a_chosen_class_is_the_only_class_of_the_manifests_handler():
    assert run("--handler src/service.py:Chosen --archive-format no-archive").exit_code == 0
    handler = opened("m")[1]["model"]["handler"].removesuffix(".py")
    code = (
        f"import {handler} as m; print([(c.__module__, c.word) for c in vars(m).values() if type(c) is type])"
    )
    printed = subprocess.check_output([sys.executable, "-c", code], cwd="m", text=True)
    assert printed.strip() == str([(handler, "chosen")])


@pytest.mark.parametrize(
    ("code", "packed"),
    [
        ("from ts.handler_utils.utils import import_class\nimport_class('net.Net')", ["net.py"]),
        ("from importlib import import_module as load\nload('b.util')", ["b/util.py"]),
        ("NAMES = ['net.Net']", []),
    ],
)
def test_a_module_that_is_imported_by_name_is_packed(code, packed):
    Path("src/service.py").write_text(f"{code}\ndef run(data, context): pass")
    assert run("--handler src/service.py:run").exit_code == 0
    assert sorted(opened("m.mar")[0]) == [*packed, "service.py"]


def test_folders_can_be_kept_relative_to_the_handler():
    assert run("--handler src/service.py:run --extra-files src/a,src/b/util.py --keep-folders").exit_code == 0
    files, manifest = opened("m.mar")
    assert sorted(files) == ["a/deep/x.json", "a/util.py", "b/util.py", "service.py"]
    assert manifest["model"]["handler"] == "service:run"


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--extra-files src/a,src/b", "b/util.py would both be util.py; rename one, or use --keep-folders"),
        ("--extra-files src/*.bin", "nothing matches 'src/*.bin'"),
        ("--serialized-file w.pt", "w.pt does not exist"),
        ("--handler src/service.py:Chosn", "no class or function 'Chosn'; it has Helper, Chosen, run"),
        ("--handler image_clasifier", "is not a built-in one"),
        ("--runtime LSP", "C++ backend"),
        ("--model-name ../m", "cannot be a model's name"),
        ("-c src/w.pt", "must hold keys and values"),
        ("-c src/typo.yaml", "'batchSise' is not a setting; write 'batchSize'"),
        ("-c src/warm.yaml", "absent.json is a warmup sample, but would not be in the archive"),
        ("--model-name src --archive-format no-archive -f", "not a packed model"),
    ],
)
def test_a_mistake_is_named_and_writes_nothing(flags, cause):
    before = set(Path().rglob("*"))
    result = run(f"--handler src/service.py {flags}")
    assert (result.exit_code, set(Path().rglob("*"))) == (1, before)
    assert cause in result.output


@pytest.mark.parametrize(("form", "name"), [("default", "m.mar"), ("no-archive", "m")])
def test_only_force_replaces_an_archive_and_it_never_packs_itself(form, name):
    flags = f"--handler image_classifier --extra-files . --keep-folders --archive-format {form}"
    assert run(flags).exit_code == 0
    first = opened(name)
    assert "use --force" in run(flags).output
    assert run(f"{flags} -f").exit_code == 0
    assert opened(name) == first


@pytest.mark.parametrize(("form", "suffix"), [("default", ".mar"), ("tgz", ".tar.gz"), ("no-archive", "")])
def test_another_version_is_written_beside_the_first(form, suffix):
    flags = f"src --handler src/service.py --model-name src --archive-format {form} --export-path src"
    assert run(f"{flags} -v 1.0").exit_code == 0
    first = opened(f"src/src{suffix}")
    second = run(flags)
    assert (second.stdout, "--force" in second.output) == (f"src/src-2.0{suffix}\n", False)
    assert f"src-2.0{suffix} already exists; use --force" in run(flags).output
    assert run(f"{flags} --force").exit_code == 0
    assert opened(f"src/src{suffix}") == first
    assert opened(f"src/src-2.0{suffix}")[0] == first[0]
    assert opened(f"src/src-2.0{suffix}")[1]["model"]["modelVersion"] == "2.0"
    Path("src/handler.py").touch()
    assert is_one_model(Path("src"))


def test_force_replaces_another_version_as_torch_model_archiver_does():
    assert run("--handler src/service.py -v 1.0").exit_code == 0
    assert run("--handler src/service.py -f").stdout == "m.mar\n"
    assert opened("m.mar")[1]["model"]["modelVersion"] == "2.0"


def test_warmup_samples_come_along():
    Path("src/config.yaml").write_text("warmup: a/deep/x.json")
    assert run("--handler src/service.py -c src/config.yaml").exit_code == 0
    assert sorted(opened("m.mar")[0]) == ["a/deep/x.json", "config.yaml", "service.py"]


def test_force_never_destroys_a_file_that_it_packs():
    assert run("--handler src/service.py --archive-format no-archive").exit_code == 0
    assert "would destroy" in run("--handler m/service.py --archive-format no-archive -f").output
    assert Path("m/service.py").exists()


def test_packing_does_not_import_torch():
    code = "import sys, app.cli.pack; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], cwd=Path(__file__).parents[3]).returncode == 0
