"""A model gets all that it asks for, or does not load."""

import contextlib
import re

import pytest

from app.config.settings import ModelSettings, Settings, TorchServeSettings
from app.registry.lazy import resolve_for_listing
from app.sources.opener import Opener
from app.sources.scratch import Scratch
from tests.app.cli.commands import relight, write
from tests.app.registry.support import resolved
from tests.support.server import ECHO, write_mar
from workers.errors import InvalidModel

FILES = {"handler.py": ECHO, "old.txt": "numpy==1.24.4", "met.txt": "numpy"}
THEIRS = [  # TorchServe serves these.
    ({"configFile": "gone.yaml"}, "the manifest's configFile is 'gone.yaml', which the model lacks"),
    ({"serializedFile": "gone.pt"}, "serializedFile is 'gone.pt'"),
    ({"config_file": "c.yaml"}, "the manifest's 'config_file' is not a field; write 'configFile'"),
    ({"modelFile": "gone.py"}, "modelFile is 'gone.py'"),
    ({"requirementsFile": "gone.txt"}, "requirementsFile is 'gone.txt'"),
    ({"requirementsFile": "old.txt"}, "old.txt asks for numpy==1.24.4 (the server has "),
    ({"config": "responseTimeout: 5s"}, "responseTimeout is '5s': expected a valid number"),
    ({"config": "maxBatchDelay: off"}, "maxBatchDelay is False: expected a number"),
    ({"config": "batchSize: 0"}, "batchSize is 0: expected greater than 0"),
    ({"config": "deviceIds: [0, -1]"}, "deviceIds is [0, -1]"),
    ({"config": "deviceType: cpu."}, "deviceType is 'cpu.': expected cpu, gpu, auto, cuda, cuda:N or mps"),
    ({"config": "minWorkers: 3\nmaxWorkers: 2"}, "maxWorkers is 2: expected at least minWorkers"),
    ({"config": "parallelLevel: 2"}, "it needs a parallelType"),
    ({"config": "batch_size: 4"}, "'batch_size' is not a setting; write 'batchSize'"),
    ({"config": "minWorker: 2"}, "write 'minWorkers'"),
]
OURS = [
    ({"config": "splitFailedBatches: flase"}, "splitFailedBatches is 'flase': expected a valid boolean"),
    ({"config": "channelsLast: 'no'"}, "channelsLast is 'no'"),
    ({"config": "splitFailedBatch: false"}, "write 'splitFailedBatches'"),
    ({"config": "isolaton: process"}, "write 'isolation'"),
    ({"config": "tensor_signature: {}"}, "write 'tensorSignature'"),
    ({"config": "warmup: gone.json"}, "warmup names 'gone.json', which the model lacks"),
]


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.setenv("TEMP", str(tmp_path))

    def run(files=FILES, *, torchserve=False, **archive):
        path = write_mar(tmp_path / "m.mar", files, **archive)
        settings = TorchServeSettings(snapshot_dir=tmp_path) if torchserve else Settings()
        with resolved(ModelSettings(url=str(path)), settings) as model:
            return model

    return run


@pytest.mark.parametrize(("archive", "cause"), THEIRS + OURS)
def test_the_load_fails_with_the_cause(load, archive, cause):
    with pytest.raises(InvalidModel, match=re.escape(cause)):
        load(**archive)


@pytest.mark.parametrize(("archive", "cause"), THEIRS)
def test_torchserve_serves_what_torchserve_serves(load, archive, cause):
    (warning,) = load(torchserve=True, **archive).warnings
    assert cause in warning


@pytest.mark.parametrize(("archive", "cause"), OURS)
def test_torchserve_refuses_a_mistake_in_one_of_our_keys(load, archive, cause):
    with pytest.raises(InvalidModel, match=re.escape(cause)):
        load(torchserve=True, **archive)


def test_torchserve_leaves_a_key_to_a_handler_that_had_it_first(load):
    files = {"handler.py": "def handle(data, context): context.model_yaml_config['warmup']"}
    spec = load(files, torchserve=True, config={"warmup": 5, "batchSize": 2}).spec
    assert (spec.warmup, spec.batch_size, spec.yaml_config["warmup"]) == ((), 2, 5)


def test_a_handlers_own_keys_and_requirements_that_are_met_are_free(load):
    keys = (
        "threshold model_name device max_length max_batch_size num_workers optimizer tasks mask warmup_steps"
    )
    config = dict.fromkeys(keys.split(), 1) | {"handler": {"batch_size": "any"}}
    model = load(config=config, requirementsFile="met.txt")
    assert (model.warnings, model.spec.yaml_config) == ([], config)


@pytest.mark.parametrize("code", ["config['batch_size']", "config.batch_size", "class C: batch_size: int"])
def test_a_key_that_the_code_reads_is_the_handlers(load, code):
    model = load({"handler.py": "import lib.options", "lib/options.py": code}, config="batch_size: 4")
    assert (model.spec.batch_size, model.spec.yaml_config) == (1, {"batch_size": 4})


@pytest.mark.parametrize("archive", [{"configFile": "gone.yaml"}, {"config": "batchSise: 2"}])
def test_a_lazy_model_is_refused_when_it_is_listed(tmp_path, monkeypatch, archive):
    monkeypatch.setenv("TEMP", str(tmp_path))
    declared = ModelSettings(url=str(write_mar(tmp_path / "m.mar", FILES, **archive)), lazy=True)
    with contextlib.closing(Scratch()) as scratch, pytest.raises(InvalidModel, match="Cannot serve m/1"):
        resolve_for_listing(declared, Opener(settings=Settings(), scratch=scratch))


@pytest.mark.parametrize("declared", [{}, {"handler": "handler.py"}])
@pytest.mark.parametrize(
    ("files", "config", "cause"),
    [
        ({"requirements.txt": "numpy==1.24.4"}, {}, "asks for numpy"),
        ({"model-config.yaml": "batchSize: many"}, {}, "batchSize is 'many'"),
        ({}, {"useJobTickets": True}, "write 'useJobTicket'"),
    ],
)
def test_a_folder_and_its_declaration_are_held_to_the_same(tmp_path, declared, files, config, cause):
    write(tmp_path, {"handler.py": ECHO} | files)
    model = ModelSettings(url=str(tmp_path), config=config, **declared)
    with pytest.raises(InvalidModel, match=cause), resolved(model, Settings()):
        pass


def test_a_registration_and_a_check_name_every_mistake(server):
    write_mar(server.store / "m.mar", FILES, config="responseTimeout: 5s", requirementsFile="old.txt")
    response, checked = server.register("m.mar"), relight("check", "m.mar", cwd=server.store)
    assert (response.status_code, checked.returncode) == (400, 1)
    for text in response.json()["message"], checked.stdout:
        assert all(part in text for part in ("'5s'", "numpy==1.24.4", "--install-requirements"))
    assert server.admin.get("/models").json()["models"] == []
