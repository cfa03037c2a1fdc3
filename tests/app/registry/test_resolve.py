import contextlib
import dataclasses

import pytest

from app.config.settings import ModelOptions, ModelSettings, Settings
from app.registry.resolve import resolve as resolve_with
from app.registry.startup import EXAMPLE, declared_models, store_models
from app.sources.opener import Opener
from app.sources.scratch import Scratch
from tests.app.registry.support import resolved
from tests.support.server import write_mar
from workers.errors import ServingError
from workers.spec import ModelSpec


@pytest.fixture(autouse=True)
def temp(tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.mktemp("temp")
    monkeypatch.setenv("TEMP", str(folder))
    yield folder
    assert list(folder.iterdir()) == []


@pytest.fixture
def resolve(tmp_path):
    def run(yaml=None, settings=None, **declared):
        write_mar(tmp_path / "m.mar", {"handler.py": "", "sample.json": "{}"}, config=yaml)
        server = Settings(model_store=tmp_path, **settings or {})
        with resolved(ModelSettings(**{"url": "m.mar", **declared}), server) as model:
            return model

    return run


def overriding(**options):
    return {"model_overrides": {"m": {"1.0": ModelOptions(**options)}}}


def changed_fields(spec):
    plain = ModelSpec(name="m", model_dir=spec.model_dir, handler="handler.py")
    given = "manifest", "yaml_config", "weights_dir", "engines_dir", "engine_cache_size", "origin"
    plain = dataclasses.replace(plain, **{name: getattr(spec, name) for name in given})
    return {key: value for key, value in vars(spec).items() if value != getattr(plain, key)}


def test_every_yaml_key_reaches_the_spec(resolve):
    keys = {
        "batchSize": (8, "batch_size"),
        "maxBatchDelay": (5, "max_batch_delay_ms"),
        "responseTimeout": (1.5, "response_timeout_s"),
        "startupTimeout": (9, "startup_timeout_s"),
        "jobQueueSize": (7, "queue_size"),
        "maxRetryTimeoutInSec": (60, "max_retry_timeout_s"),
        "clientTimeoutInMills": (250, "client_timeout_ms"),
        "useJobTicket": (True, "refuse_when_busy"),
        "deviceType": ("cpu", "device"),
        "continuousBatching": (True, "continuous_batching"),
        "sequenceBatching": (True, "sequence_batching"),
        "asyncCommunication": (True, "async_handler"),
        "sequenceMaxIdleMSec": (11, "sequence_max_idle_ms"),
        "sequenceTimeoutMSec": (12, "sequence_timeout_ms"),
        "maxNumSequence": (13, "max_sequences"),
        "maxSequenceJobQueueSize": (14, "max_sequence_queue_size"),
        "isolation": ("process", "isolation"),
        "trustPickle": (True, "trust_pickle"),
        "splitFailedBatches": (False, "split_failed_batches"),
        "strictBatchDelay": (True, "strict_batch_delay"),
        "batchBySize": (False, "batch_by_size"),
        "torchThreads": (3, "torch_threads"),
        "recycleAfterRequests": (15, "recycle_after_requests"),
        "recycleAboveMb": (16, "recycle_above_mb"),
        "envelope": ("json", "envelope"),
        "optimize": ("fast", "optimize"),
        "preprocessWorkers": (0, "preprocess_workers"),
        "exifOrientation": (False, "exif_orientation"),
        "task": ("text-generation", "task"),
        "asyncBatching": (True, "async_batching"),
    }
    model = resolve({key: value for key, (value, _) in keys.items()})
    assert changed_fields(model.spec) == {field: value for value, field in keys.values()}
    assert model.warnings == []


@pytest.mark.parametrize(
    ("yaml", "expected"),
    [
        ({"deviceType": "GPU", "deviceIds": [1, 0]}, {"device_ids": (1, 0)}),
        ({"optimize": False}, {"optimize": "off"}),  # As YAML reads `optimize: off`.
        ({"batchSize": "8", "responseTimeout": None}, {"batch_size": 8}),
        (
            {"parallelType": "tp", "torchrun": {"nproc-per-node": 2}},
            {"parallel_type": "tp", "parallel_level": 2},
        ),
        (
            {"parallelType": "pp", "parallelLevel": 4},
            {"parallel_type": "pp", "parallel_level": 4},
        ),
        ({"parallelType": "custom", "parallelLevel": 4}, {"parallel_type": "custom", "parallel_level": 4}),
        ({"device": "cuda:7", "handler": {"batchSize": 9}}, {}),
    ],
)
def test_yaml_values_are_put_in_the_servers_terms(resolve, yaml, expected):
    assert changed_fields(resolve(yaml).spec) == expected


@pytest.mark.parametrize(("kind", "ranks"), [("tp", 4), ("pp", 4), ("custom", 0)])
def test_a_custom_parallel_model_starts_its_own_ranks(resolve, kind, ranks):
    assert resolve({"parallelType": kind, "parallelLevel": 4}).spec.ranks == ranks


def test_warmup_samples_are_files_of_the_model(resolve):
    spec = resolve({"warmup": "sample.json"}).spec
    assert spec.warmup == (spec.model_dir / "sample.json",)
    with pytest.raises(ServingError, match="outside the model's folder"):
        resolve({"warmup": ["../sample.json"]})


def test_the_declaration_beats_the_yaml_then_the_overrides_then_the_server(resolve):
    server = {"default_response_timeout": 1}
    overridden = server | overriding(response_timeout=2)
    models = [
        resolve({"batchSize": 2}, server),  # A file without the key resets nothing.
        resolve({"batchSize": 2}, overridden),
        resolve({"responseTimeout": 3}, overridden),
        resolve({"responseTimeout": 3}, overridden, response_timeout=4),
    ]
    assert [model.spec.response_timeout_s for model in models] == [1, 2, 3, 4]


@pytest.mark.parametrize(
    ("yaml", "declared", "expected"),
    [
        ({}, {}, (4, 4)),
        ({"minWorkers": 2}, {}, (2, 2)),
        ({"maxWorkers": 2}, {}, (2, 2)),
        ({"minWorkers": 0, "maxWorkers": 0}, {}, (4, 4)),
        ({"minWorkers": 2, "maxWorkers": 3}, {"max_workers": 1}, (1, 1)),
        ({"minWorkers": 2, "maxWorkers": 3}, {"min_workers": 0, "max_workers": 0}, (0, 0)),
    ],
)
def test_worker_counts(resolve, yaml, declared, expected):
    assert resolve(yaml, **declared).worker_counts(4) == expected


def test_declared_config_is_merged_over_the_yaml(resolve):
    spec = resolve({"handler": {"a": 1, "b": 2}}, config={"handler": {"b": 3}, "batchSize": 6}).spec
    assert (spec.yaml_config["handler"], spec.batch_size) == ({"a": 1, "b": 3}, 6)


@pytest.mark.parametrize(
    ("declared", "cause"),
    [
        ({"name": "a/b"}, "cannot be a model's name"),
        ({"version": "all"}, "cannot be a version"),
        ({"min_workers": 2, "max_workers": 1}, "below the minimum"),
        ({"batch_size": 2**40}, "batch_size is above the limit"),
        ({"url": "absent.mar"}, "not in the model store"),
        ({"url": "s3://bucket/m.mar"}, "Cannot fetch s3://"),
        ({"url": None}, "needs a url"),
        ({"url": None, "handler": "image_classifier"}, "needs weights"),
    ],
)
def test_a_bad_declaration_names_its_fault(resolve, declared, cause):
    with pytest.raises(ServingError, match=cause):
        resolve(**declared)


def test_a_handler_and_weights_are_served_in_place(resolve, tmp_path):
    folder = tmp_path / "cats"
    folder.mkdir()
    for path in folder / "handler.py", folder / "net.py", tmp_path / "w.pt":
        path.touch()
    (folder / "model-config.yaml").write_text("batchSize: 3")
    files = {"weights": tmp_path / "w.pt", "model_file": folder / "net.py"}
    spec = resolve(url=None, handler=f"{folder}/handler.py:Cats", **files).spec
    assert (spec.name, spec.model_dir, spec.handler, spec.batch_size) == (
        "cats",
        folder,
        "handler.py:Cats",
        3,
    )
    assert spec.model_dir / spec.manifest["model"]["serializedFile"] == tmp_path / "w.pt"
    assert spec.manifest["model"]["modelFile"] == "net.py"

    spec = resolve(url=None, handler="image_classifier", weights=tmp_path / "w.pt").spec
    assert (spec.name, spec.model_dir, spec.manifest["model"]["serializedFile"]) == ("w", tmp_path, "w.pt")


def test_a_folder_without_a_manifest_needs_a_handler_from_somewhere(resolve, tmp_path):
    (tmp_path / "bare").mkdir()
    with pytest.raises(ServingError, match=r"no MAR-INF/MANIFEST\.json"):
        resolve(url="bare")
    spec = resolve(url="bare", settings={"default_service_handler": "service.py"}).spec
    assert (spec.label, spec.handler, spec.manifest) == ("bare/1.0", "service.py", None)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, [(None, "a.mar"), (None, "b.tar.gz"), (None, "c")]),
        ({"load_models": []}, []),
        ({"models": [ModelSettings(url="c")]}, [(None, "c")]),
        ({"load_models": ["ALL", "x = a.mar"]}, [("x", "a.mar"), (None, "b.tar.gz"), (None, "c")]),
        ({"load_models": ["https://example.invalid/m?s=1"]}, [(None, "https://example.invalid/m?s=1")]),
    ],
)
def test_which_models_load_at_startup(tmp_path, settings, expected):
    for name in "a.mar", "b.tar.gz", ".d.mar", "README.txt", "c/MAR-INF/MANIFEST.json", "logs/today":
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    settings = Settings(model_store=tmp_path, **settings)
    assert [(m.name, m.url) for m in declared_models(settings) + store_models(settings)] == expected


def test_the_example_loads_only_when_nothing_is_configured():
    assert [model.url for model in declared_models(Settings())] == [str(EXAMPLE)]
    assert declared_models(Settings(serve_example=False)) == []


@pytest.mark.parametrize(("install", "listing"), [(True, "requirements.txt"), (False, "")])
def test_a_lone_handler_has_the_requirements_beside_it_if_they_are_to_be_installed(
    tmp_path, install, listing
):
    (tmp_path / "h.py").touch()
    (tmp_path / "requirements.txt").write_text("no-such-package")
    with contextlib.closing(Scratch()) as scratch:
        opener = Opener(settings=Settings(install_py_dep_per_model=install), scratch=scratch)
        model = resolve_with(ModelSettings(handler=str(tmp_path / "h.py")), opener)
    assert model.manifest.requirements_file == listing
