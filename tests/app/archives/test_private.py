"""No way to pack takes a secret along, unless a flag names that file."""

import json
import tarfile
import zipfile
from pathlib import Path

import pytest
import typer
from typer.testing import CliRunner

from app.cli.pack import pack

PEM = "-----BEGIN RSA PRIVATE KEY-----\nMIIEsecret\n-----END RSA PRIVATE KEY-----\n"
PRIVATE = {
    ".env.production": "TOKEN=secret",
    ".netrc": "password secret",
    "prod.env": "TOKEN=secret",
    "key_file.json": "secret",
    "management.key": "secret",
    "id_ed25519": "secret",
    "tls/bundle.pem": f"-----BEGIN CERTIFICATE-----\nMIIB\n-----END CERTIFICATE-----\n{PEM}",
    "tls/server.der": b"\x30\x82\x04\xbe\x02\x01\x00\x30\x0dsecret",
    "account.json": json.dumps({"private_key": PEM}),
    "config.properties": "management_key=secret\nprivate_key_file=tls/own-name",
    "tls/own-name": "secret",
    "config.toml": '[[models]]\nurl = "https://me:secret@example.invalid/m.mar"',
    "prod.toml": 'inference_key_file = "word.txt"\nstate_dir = "kept"',
    "broken.toml": 'management_key = "secret',
    "word.txt": "secret",
    "logs/ts_log.log": "secret",
    "logs/access_log.31-Dec.log.gz": "secret",
    "logs/model_log.2026-12-31.1.log.txt": "secret",
    "logs/config/20261225072607844-shutdown.cfg": "secret",
    "state/snapshots/0000000006.json": "secret",
    "state/crashes/last-end.json": "secret",
}
PRIVATE_FOLDERS = {".aws": "config", ".git": "config", "kept": "anything", "env": "pyvenv.cfg"}
LINKS = {"notes.txt": "home/.pgpass", "cloud": "home/.kube", "deploy": "home/keys/id_rsa"}
OWN = {
    "__init__.py": "",
    "util.py": "def is_key(text): return text.startswith('-----BEGIN PRIVATE KEY-----')",
    "ca.pem": "-----BEGIN CERTIFICATE-----\nMIIB\n-----END CERTIFICATE-----\n",
    "config.json": "{}",
    "tokenizer/config.toml": 'device = "cpu"\nlowercase = true',
    "keywords.txt": "",
    "logs/epoch-3.pt": "weights",
    "snapshots/0001.json": "{}",
}
WAYS = {
    "folder": "m",
    "file": "m/handler.py",
    "flags": "-v 1 --handler m/handler.py",
    "extra folder": "-v 1 --handler m/handler.py --keep-folders --extra-files m/lib",
    "glob": "-v 1 --handler m/handler.py --keep-folders --extra-files m/lib/**/*,m/lib/.*",
}


def write(files, under=""):
    for name, content in files.items():
        (path := Path(under, name)).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    (folder := tmp_path / ".hidden above the model").mkdir()
    monkeypatch.chdir(folder)
    write({"m/handler.py": "import lib.util\nFILES = ['lib/.netrc', 'lib/.aws/config']\ndef predict(): ..."})
    write(PRIVATE | OWN | {f"{name}/{file}": "secret" for name, file in PRIVATE_FOLDERS.items()}, "m/lib")
    write({".pgpass": "secret", ".kube/config": "secret", "keys/id_rsa": "secret"}, "home")
    write({"home/.cache/huggingface/hub/blobs/0a1b": "weights"})
    for name, target in (LINKS | {"model.bin": "home/.cache/huggingface/hub/blobs/0a1b"}).items():
        Path("m/lib", name).symlink_to(folder / target)


def run(flags):
    (app := typer.Typer()).command()(pack)
    return CliRunner().invoke(app, f"{flags} --model-name out".split())


def packed(flags):
    """The archive's files, and what the command said that it left out."""
    result = run(flags)
    assert result.exit_code == 0, result.output
    path = Path(result.stdout.strip())
    if path.is_dir():
        names = [str(file.relative_to(path)) for file in path.rglob("*") if file.is_file()]
    elif path.suffix == ".gz":
        with tarfile.open(path) as archive:
            names = [name.removeprefix("out/") for name in archive.getnames()]
    else:
        with zipfile.ZipFile(path) as archive:
            names = archive.namelist()
    listed = {line.split()[0] for line in result.stderr.splitlines() if line.startswith("  ")}
    return set(names) - {"MAR-INF/MANIFEST.json"}, listed


@pytest.mark.parametrize("form", ["default", "tgz", "no-archive"])
@pytest.mark.parametrize("way", WAYS)
def test_only_the_models_own_files_are_packed_and_the_rest_is_listed(way, form):
    names, listed = packed(f"{WAYS[way]} --archive-format {form}")
    assert names == {"handler.py", "lib/model.bin", *(f"lib/{name}" for name in OWN)}
    assert listed == {f"m/lib/{name}" for name in PRIVATE | PRIVATE_FOLDERS | LINKS}


@pytest.mark.parametrize("way", ["folder", "file", "extra folder"])
def test_naming_a_file_packs_it(way):
    names, listed = packed(f"{WAYS[way]} --extra-files m/lib/.netrc,m/lib/tls/bundle.pem")
    assert {"lib/.netrc", "lib/tls/bundle.pem"} <= names and "lib/tls/server.der" not in names
    assert "m/lib/.netrc" not in listed


def test_a_key_file_that_a_variable_names_is_left_out(monkeypatch):
    monkeypatch.setenv("RELIGHT_MANAGEMENT_KEY_FILE", "m/lib/keywords.txt")
    assert "m/lib/keywords.txt" in packed("m")[1]


@pytest.mark.parametrize(
    ("code", "text", "is_packed"),
    [("", "size = 3", False), ("'config.toml'", "size = 3", True), ("'config.toml'", "api_key = 'k'", False)],
)
def test_a_config_toml_at_the_top_is_packed_only_if_it_is_the_handlers(code, text, is_packed):
    write({"m/handler.py": f"{code}\ndef predict(): ...", "m/config.toml": text})
    assert ("config.toml" in packed("m")[0]) is is_packed


def test_a_model_is_not_packed_without_code_that_it_needs():
    write({"m/handler.py": "import signing\ndef predict(): ...", "m/signing.py": f"KEY = '''{PEM}'''"})
    for way in WAYS.values():
        assert "The model needs signing.py, which is a private key" in run(way).output
    assert "signing.py" in packed("m --extra-files m/signing.py")[0]
