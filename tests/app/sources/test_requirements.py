import importlib.util
import io
import os
import zipfile
from concurrent.futures import ThreadPoolExecutor

import pytest

from app.sources.requirements import install
from tests.support.server import Server
from workers.errors import InvalidModel

pytestmark = pytest.mark.slow

WHEEL = "dep-1.0-py3-none-any.whl"


def wheel(name, word, *needs):
    info, buffer = f"{name}-1.0.dist-info", io.BytesIO()
    requires = "".join(f"Requires-Dist: {need}\n" for need in needs)
    with zipfile.ZipFile(buffer, "w") as archive:
        archive.writestr(f"{name}.py", word)
        archive.writestr(f"{info}/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: 1.0\n{requires}")
        archive.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        archive.writestr(f"{info}/RECORD", "")
    return buffer.getvalue()


@pytest.fixture(params=["pip", "uv"])
def installer(request, monkeypatch, tmp_path):
    """Installs from a folder of files, with no package index."""
    for name, value in {"PIP_NO_INDEX": "1", "UV_OFFLINE": "1", "UV_CACHE_DIR": str(tmp_path / "uv")}.items():
        monkeypatch.setenv(name, value)
    if request.param == "uv":
        monkeypatch.setattr("app.sources.requirements.is_installed", lambda name: False)

    def run(folder, files, timeout_s=200, **options):
        model = tmp_path / folder
        model.mkdir()
        for name, content in files.items():
            (model / name).write_bytes(content)
        return install(model / "requirements.txt", model, tmp_path / "cache", timeout_s=timeout_s, **options)

    return run


def environments(tmp_path):
    return [path for path in (tmp_path / "cache").iterdir() if path.is_dir()]


def test_one_install_serves_every_copy_and_reuses_the_servers_torch(installer, tmp_path):
    files = {"requirements.txt": f"\ufeff./{WHEEL}\r\n".encode(), WHEEL: wheel("dep", "one", "torch")}
    files["queue.py"] = b"raise SystemExit('the archive shadowed the standard library')"
    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(installer, "ab", [files, files])
    assert first == second and len(environments(tmp_path)) == 1
    assert {path.name for path in first[0].iterdir()} - {"__pycache__"} == {"dep.py", "dep-1.0.dist-info"}


def test_looking_for_pip_leaves_setuptools_usable_for_the_servers_threads():
    files = {
        "handler.py": "predict = lambda batch: batch\ndef unused(): import pip",
        "requirements.txt": f"./{WHEEL}",
        WHEEL: wheel("dep", ""),
    }
    compiles = "import setuptools\npredict = lambda batch: [setuptools.__name__]"
    with Server({"install_py_dep_per_model": True}, env={"PIP_NO_INDEX": "1"}) as server:
        server.deploy("installs", files, requirementsFile="requirements.txt")
        server.deploy("compiles", compiles, config={"isolation": "thread"})
        assert server.predict("compiles", json={}).text == "setuptools"


def test_a_changed_wheel_gets_a_new_environment(installer):
    files = {"requirements.txt": b"-r more.txt", "more.txt": f"./{WHEEL}".encode()}
    (one,), (two,) = (installer(word, {**files, WHEEL: wheel("dep", word)}) for word in ("one", "two"))
    assert [(folder / "dep.py").read_text() for folder in (one, two)] == ["one", "two"]


def test_another_version_is_installed_beside_the_servers_and_leaves_it_alone(installer):
    name = "orjson-1.0-py3-none-any.whl"
    (folder,) = installer("a", {"requirements.txt": f"./{name}".encode(), name: wheel("orjson", "old")})
    assert [path.name for path in folder.glob("*-info")] == ["orjson-1.0.dist-info"]
    assert os.path.exists(importlib.util.find_spec("orjson").origin)


def test_requirements_that_the_server_meets_add_nothing(installer):
    assert installer("a", {"requirements.txt": b"torch\nnumpy>=1\n"}) == ()


def test_a_failure_shows_the_installers_output_and_leaves_nothing(installer, tmp_path):
    with pytest.raises(InvalidModel, match=r"(?s)Cannot install requirements\.txt.*relight-absent"):
        installer("a", {"requirements.txt": b"relight-absent==1"})
    assert environments(tmp_path) == []


def test_an_install_has_a_time_limit(installer, tmp_path):
    with pytest.raises(InvalidModel, match="install_timeout"):
        installer("a", {"requirements.txt": b"numpy"}, timeout_s=0.001)
    assert environments(tmp_path) == []


def test_an_interrupted_install_is_done_again(installer, tmp_path):
    files = {"requirements.txt": f"./{WHEEL}".encode(), WHEEL: wheel("dep", "one")}
    (folder,) = installer("a", files)
    (environments(tmp_path)[0] / "complete").unlink()
    (folder / "dep.py").unlink()
    assert installer("b", files) == (folder,)
    assert (folder / "dep.py").read_text() == "one"


def test_the_installers_output_shows_no_signature(installer):
    with pytest.raises(InvalidModel, match=r"https://example\.invalid/dep") as caught:
        installer("a", {"requirements.txt": b"not valid https://example.invalid/dep?signature=secret"})
    assert "secret" not in caught.value.message
