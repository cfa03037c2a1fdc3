"""A format that we do not serve is named for what it is, on every way in.

The names and the first bytes are those that each format's own library writes.
"""

import contextlib
import gzip
import io
import logging
import os
import pickle
import re
import shutil
import zipfile

import pytest
from typer.testing import CliRunner

from app.archives import formats
from app.cli.relight import cli
from app.config.settings import ModelSettings, Settings
from app.registry.lazy import resolve_for_listing
from app.registry.startup import declared_models, store_models
from app.sources.hub.tasks import _REMEDIES
from app.sources.opener import Opener
from app.sources.scratch import Scratch
from tests.app.cli.commands import relight
from tests.docs.test_links import ROOT, anchors_of
from tests.support.server import ECHO, write_mar
from workers.errors import ServingError

POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 90868376\n"
SAFETENSORS = b"\x02\0\0\0\0\0\0\0{}"
BERT = b'{"architectures": ["BertModel"]}'
SKLEARN = b"\x80\x04\x95\x03\x02\0\0\0\0\0\0\x8c\x1esklearn.linear_model._logistic\x94"


def zipped(files):
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        for name, data in files.items():
            archive.writestr(name, data)
    return file.getvalue()


def empty(names):
    return dict.fromkeys(names.split(), b"")


FILES = [
    ("GGUF", "m.gguf", b"GGUF\x03\0\0\0"),
    ("GGUF", "sha256-6a07", b"GGUF\x03\0\0\0"),
    ("Keras", "m.keras", zipped(empty("config.json metadata.json model.weights.h5"))),
    ("Keras", "m.h5", b"\x89HDF\r\n\x1a\n"),
    ("TFLite", "m.lite", b"\x1c\0\0\0TFL3"),
    ("Core ML", "m.mlmodel", b"\x08\x04"),
    ("TensorRT", "m.engine", b"ftrt"),
    ("BentoML", "m.bento", b"\xfd7zXZ\0"),
    ("NeMo", "m.nemo", bytes(257) + b"ustar"),
    ("scikit-learn", "m.sav", SKLEARN),
    ("scikit-learn", "m.joblib", b"x^}\x93"),
    ("scikit-learn", "m.pkl.gz", gzip.compress(SKLEARN)),
    ("XGBoost", "m.json", b'{"learner":{"attributes":{}'),
    ("XGBoost", "m.model", b"{L\0\0\0\0\0\0\0\x07learner{"),
    ("XGBoost", "m.pkl", b"\x80\x04\x95\xe1\x12\0\0\0\0\0\0\x8c\x0fxgboost.sklearn\x94"),
    ("LightGBM", "m.txt", b"tree\nversion=v4\nnum_class=1\n"),
    ("OpenVINO", "m.xml", b'<?xml version="1.0"?>\n<net name="Model0" version="11">'),
    ("Lightning", "epoch=3.ckpt", zipped(empty("archive/data.pkl"))),
    ("Lightning", "m.pt", zipped({"m/data.pkl": pickle.dumps({"pytorch-lightning_version": "2.5.0"})})),
    ("safetensors", "m.safetensors", SAFETENSORS),
    ("state dict", "w.bin", zipped(empty("w/data.pkl w/version"))),
    ("Git LFS", "m.onnx", POINTER),
    ("Git LFS", "m.mar", POINTER),
]
FOLDERS = [
    ("peft adapter", empty("adapter_config.json adapter_model.safetensors tokenizer.model")),
    ("diffusers", empty("model_index.json text_encoder/config.json text_encoder/model.safetensors")),
    ("MLflow", empty("MLmodel model.pkl requirements.txt")),
    ("ONNX", {"config.json": BERT, "onnx/model.onnx": b"", "spiece.model": b""}),
    ("ONNX", {"modules.json": b"[]", **empty("config_sentence_transformers.json onnx/model.onnx")}),
    ("GGUF", {"config.json": BERT, "Q4/m.gguf": b""}),
    ("OpenVINO", {"config.json": BERT, **empty("openvino_model.xml openvino_model.bin")}),
    ("CTranslate2", empty("config.json model.bin shared_vocabulary.json")),
    ("SavedModel", empty("saved_model.pb keras_metadata.pb variables/variables.index")),
    ("SavedModel", empty("1/saved_model.pb 2/saved_model.pb")),
    ("Core ML", empty("Manifest.json Data/com.apple.CoreML/model.mlmodel")),
    ("MLX", empty("config.json weights.npz")),
    ("Triton", empty("a/config.pbtxt a/1/model.plan b/config.pbtxt b/1/model.onnx")),
    ("Triton", {"config.pbtxt": b"", "1/model.py": b"", "env.tar.gz": gzip.compress(bytes(1024))}),
    ("BentoML", empty("bento.yaml src/service.py")),
    ("spaCy", empty("config.cfg meta.json vocab/strings.json")),
    ("open_clip", empty("open_clip_config.json open_clip_model.safetensors")),
    ("piper", empty("voice.onnx voice.onnx.json")),
    ("Hugging Face's cache", empty("refs/main blobs/4d7a snapshots/751b/config.json")),
    ("with no weights", {"config.json": BERT}),
    (
        r"'a' \(an MLflow model\), 'b' \(a model that transformers saved\)",
        empty("a/MLmodel b/config.json b/model.safetensors"),
    ),
    *((what, {name: data}) for what, name, data in FILES if name not in ("m.mar", "m.onnx")),
]


@pytest.fixture
def store(tmp_path):
    (tmp_path / "store").mkdir()
    return tmp_path / "store"


@pytest.fixture
def opened(store, monkeypatch):
    """What the configuration's model, or the API's, resolves to."""
    monkeypatch.setenv("TEMP", str(store.parent))

    def open_model(url, from_api=False, **options):
        declared = ModelSettings(url=url, **options)
        settings = Settings(model_store=store, models=[declared])
        (declared,) = [declared] if from_api else declared_models(settings)
        return resolve_for_listing(declared, Opener(settings=settings, scratch=scratch, from_api=from_api))

    with contextlib.closing(Scratch()) as scratch:
        yield open_model


def save(folder, files):
    for name, data in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)
    return folder


def packing(target):
    done = CliRunner().invoke(cli, ["pack", str(target), "--export-path", str(target.parent / "out")])
    assert done.exit_code == 1
    return " ".join(done.output.split())


@pytest.mark.parametrize(("what", "name", "data"), FILES, ids=[name for _, name, _ in FILES])
def test_a_file_is_named(opened, store, what, name, data):
    save(store, {name: data})
    configured = [] if what == "GGUF" else [{}, {"lazy": True}]  # See tests/app/sources/test_engines.py.
    for way in {"from_api": True}, *configured:
        with pytest.raises(ServingError, match=f"{name} is .*{what}"):
            opened(name, **way)
    assert what in packing(store / name)


@pytest.mark.parametrize(("what", "files"), FOLDERS, ids=[what for what, _ in FOLDERS])
def test_a_folder_is_named_also_inside_an_archive(opened, store, what, files):
    save(store / "m", files)
    shutil.make_archive(store / "m", "zip", store / "m")
    shutil.make_archive(store / "m", "gztar", store, "m")
    for url, way in ("m", {}), ("m", {"from_api": True}), ("m.zip", {}), ("m.tar.gz", {"lazy": True}):
        with pytest.raises(ServingError, match=what):
            opened(url, **way)
    assert re.search(what, packing(store / "m"))


def test_the_log_names_what_all_skips(store, caplog):
    caplog.set_level(logging.INFO)
    write_mar(store / "m.mar", ECHO)
    save(store, empty("tuned/MLmodel big.gguf notes.txt"))
    assert [model.url for model in store_models(Settings(model_store=store))] == ["m.mar"]
    assert "'tuned' in the model store: it holds an MLflow model" in caplog.text
    assert "'big.gguf' in the model store: it is a GGUF model" in caplog.text


def test_stray_weights_do_not_hide_a_folders_archives(opened, store):
    write_mar(save(store / "models", empty("w.pt")) / "m.mar", ECHO)
    assert opened("models").spec.name == "m"


def test_an_archive_is_one_whatever_its_name(opened, store):
    write_mar(store / "m.keras", ECHO, name="m")
    assert opened("m.keras").spec.name == "m"


def test_a_damaged_archive_is_still_called_that(opened, store):
    whole = zipped({"MLmodel": os.urandom(1000)})
    save(store, {"m.mar": whole[:500], "m.zip": whole[:500]})
    for name in "m.mar", "m.zip":
        with pytest.raises(ServingError, match="damaged or cut short"):
            opened(name)


def test_a_folder_that_holds_one_model_means_that_one(opened, store):
    save(store, {"outer/inner/handler.py": b"def predict(text: str): ..."})
    assert opened("outer").spec.model_dir == store / "outer/inner"


def test_another_programs_handler_does_not_hide_a_format_and_ours_serves_it(opened, store):
    save(
        store / "m",
        {"model_index.json": b"", "modules.json": b"{}", "handler.py": b"class EndpointHandler: ..."},
    )
    with pytest.raises(ServingError, match="diffusers"):
        opened("m")
    save(store / "m", {"handler.py": b"def predict(text: str): ..."})
    assert opened("m").spec.handler == "handler.py"
    shutil.make_archive(store / "m", "zip", store / "m")
    with pytest.raises(ServingError, match="a handler with no MAR-INF"):
        opened("m.zip")


def test_a_pointer_is_named_in_place_of_a_handlers_weights(opened, store):
    save(store / "m", {"handler.py": b"def predict(text: str): ...", "w.onnx": POINTER})
    write_mar(store / "m.mar", {"handler.py": ECHO, "w.onnx": POINTER}, serializedFile="w.onnx")
    for url in "m", "m.mar":
        with pytest.raises(ServingError, match=r"w\.onnx is a Git LFS pointer"):
            opened(url)
    assert "w.onnx is a Git LFS pointer" in packing(store / "m")


def test_a_pointer_is_named_in_place_of_a_clones_shard(opened, store):
    index = b'{"weight_map": {"a": "1.safetensors", "b": "2.safetensors"}}'
    shards = {"1.safetensors": SAFETENSORS, "2.safetensors": POINTER}
    save(store / "m", {"config.json": BERT, "model.safetensors.index.json": index, **shards})
    with pytest.raises(ServingError, match=r"m/2\.safetensors is a Git LFS pointer.*git lfs pull"):
        opened("m")


def test_nothing_is_unpickled_and_no_pipe_is_opened(tmp_path):
    class Marks:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    save(tmp_path, {"m.pkl": pickle.dumps(Marks())})
    os.mkfifo(tmp_path / "pipe")
    assert "a pickle" in formats.explain(tmp_path, "m")
    assert not (tmp_path / "ran").exists()


def test_each_remedy_leads_to_its_place_in_the_manual():
    remedies = [known.remedy for known in formats.FORMATS] + list(_REMEDIES.values())
    places = set(re.findall(r"(docs/\w+\.md)#([\w-]+)", " ".join(remedies)))
    assert places and [place for place in places if place[1] not in anchors_of(ROOT / place[0])] == []


def test_the_command_and_the_api_say_it(server, tmp_path):
    save(server.store, empty("tuned/MLmodel"))
    refused = server.register("tuned")
    assert refused.status_code == 400 and "recipes.md#mlflow" in refused.json()["message"]
    done = relight("check", server.store / "tuned", cwd=tmp_path)
    assert done.returncode == 1 and "holds an MLflow model" in done.stdout
