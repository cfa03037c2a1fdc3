"""config.properties, TS_* variables and snapshots as settings, and those settings as TOML."""

import importlib.util
import os
import re
import shutil
from pathlib import Path

import pytest

from app.cli.targets import to_toml
from app.config.load import load_settings
from app.config.settings import ModelOptions, Settings, SettingsError
from app.config.torchserve.load import load_properties

FIXTURES = Path(__file__).parent / "fixtures"
REAL_SNAPSHOT = FIXTURES / "20261225072607844-shutdown.cfg"  # Written by TorchServe 0.12.0.


@pytest.fixture
def load(tmp_path):
    def load(text="", flags=None, **variables):
        (tmp_path / "given.properties").write_text(text)
        return load_properties(tmp_path / "given.properties", flags=flags, environ=variables, cwd=tmp_path)

    return load


@pytest.fixture
def snapshot(tmp_path):
    (tmp_path / "logs/config").mkdir(parents=True)
    return Path(shutil.copy(REAL_SNAPSHOT, tmp_path / "logs/config"))


def restart(folder, **flags):
    return load_properties(flags=flags, restore=True, environ={}, cwd=folder)


def test_the_defaults_are_torchserves(load, tmp_path):
    settings = load()
    addresses = settings.inference_address, settings.management_address, settings.metrics_address
    assert addresses == tuple(f"http://127.0.0.1:{port}" for port in (8080, 8081, 8082))
    assert settings.grpc_management_address == "127.0.0.1:7071"
    assert (settings.authorization, settings.token_file) == ("tokens", tmp_path / "key_file.json")
    assert (settings.enable_model_api, settings.api_initial_workers) == (False, 0)
    assert (settings.load_models, settings.serve_example, settings.warnings) == ([], False, [])


def test_grpc_is_off_without_its_extra(load, monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    assert (load().grpc_inference_address, load().warnings) == (None, [])
    assert "relight[grpc]" in load("grpc_inference_port=1").warnings[0]


@pytest.mark.parametrize(
    ("text", "key", "expected"),
    [
        ("management_address=http://127.0.0.1:8080", "management_address", None),
        ("inference_address=unix:///run/a.sock", "inference_address", "unix:/run/a.sock"),
        ("grpc_inference_address=::1\ngrpc_inference_port=1", "grpc_inference_address", "[::1]:1"),
        ("grpc_management_max_connection_age_ms=5", "grpc_max_connection_age_ms", {"management": 5}),
        ("default_workers_per_model=3", "api_initial_workers", 3),
        ("default_workers_per_model=0", "default_workers_per_model", None),
        ("default_workers_per_model=3\ndebug=true", "default_workers_per_model", 1),
        ("disable_token_authorization=TRUE", "authorization", "off"),
        ("ts_header_key_sequence_id=X-Id", "sequence_id_header", "X-Id"),
        ("load_models=standalone", "load_models", []),
        ("job_queue_size=", "job_queue_size", 100),
        ("", "isolation", "process"),
        ("isolation=auto", "isolation", "auto"),
        ("metrics_mode=Prometheus", "metrics_log_dir", None),
        ("log_files=false", "log_dir", None),
        ("metric_time_interval=5", "metric_time_interval", 5),
        ("ipex_enable=false", "warnings", []),
        (
            'models={"m": {"1": {"idleTimeout": 5}}}',
            "model_overrides",
            {"m": {"1": ModelOptions(idle_timeout=5)}},
        ),
        (
            'models={"m": {"1": {"batchSize": "4", "minWorkers": 0, "maxBatchDelay": -1, "marName": "x"}}}',
            "model_overrides",
            {"m": {"1": ModelOptions(batch_size=4)}},
        ),
    ],
)
def test_each_key_keeps_its_meaning(load, text, key, expected):
    assert getattr(load(text), key) == expected


def test_precedence_is_ts_variable_then_flag_then_our_variable_then_file(load):
    file = "enable_envvars_config=true\njob_queue_size=1"
    flag, ours = {"job_queue_size": "3"}, {"RELIGHT_JOB_QUEUE_SIZE": "2"}
    loads = load(file), load(file, **ours), load(file, flag, **ours), load(file, flag, TS_JOB_QUEUE_SIZE="4")
    assert [settings.job_queue_size for settings in loads] == [1, 2, 3, 4]


def test_variables_with_irregular_names_or_switches_of_their_own(load):
    variables = {
        "TS_TOKEN_EXPIRATION_TIME_MIN": "5",
        "TS_HEADER_KEY_SEQUENCE_END": "x",
    }
    settings = load("enable_envvars_config=true", TS_MODELS="not JSON", **variables)
    assert (settings.token_expiration_min, settings.sequence_end_header) == (5, "x")
    both = "enable_envvars_config=true\nuse_env_allowed_urls=true"
    assert load(both, TS_ALLOWED_URLS="a").allowed_urls == ["a"]


@pytest.mark.parametrize("text", ["yes", "1", "truedefault_response_timeout=60"])
def test_a_boolean_that_is_not_true_is_false_with_a_warning(load, text):
    settings = load(f"enable_model_api={text}\ndisable_token_authorization={text}")
    assert (settings.enable_model_api, settings.authorization) == (False, "tokens")
    assert [warning.split()[0] for warning in settings.warnings] == [
        "enable_model_api",
        "disable_token_authorization",
    ]


def test_whatever_is_not_used_is_reported(load):
    text = 'vmargs=-Xmx1g\nio_ratio=5\njob_que_size=1\nmodels={"m": {"1": {"batch_size": 2}}}'
    settings = load(text, {"enable_model_api": "true"}, TS_JOB_QUEUE_SIZE="4")
    assert settings.no_effect == ["io_ratio", "vmargs"]
    assert settings.warnings == [
        "Ignored without enable_envvars_config=true: TS_JOB_QUEUE_SIZE",
        "'job_que_size' is not used; the nearest valid key is job_queue_size",
        "models.m.1.batch_size is not used; the nearest valid key is batchSize",
    ]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("job_queue_size=ten", "given.properties: job_queue_size = 'ten'"),
        ("snapshots=yes", "expected true or false"),
        ("model_store=$$UNSET$$", "model_store uses the environment variable UNSET, which is not set"),
        ("models={\n}", "models: not valid JSON"),
        ('models={"m": {"batchSize": 1}}', "models.m.batchSize must be a JSON object"),
        ('model_snapshot={"models": {"m": {"1": {}}}}', "needs a marName"),
        ('models={"m": {"1": {"idleTimeot": 5}}}', "did you mean idleTimeout?"),
        ('models={"m": {"1": {"lazy": "flase"}}}', "lazy = 'flase'"),
        ("relight_snapshot_format=2", "in format '2'"),
        ("keystore=a.p12", "openssl pkcs12 -in a.p12"),
        ("keystore=a.jks\nkeystore_type=JKS", "keytool -importkeystore -srckeystore a.jks"),
        ("ipex_enable=true", "IPEX"),
        ("cpp_log_config=a", "C++ backend"),
        ("plugins_path=.", "Java plugins, which relight does not support: endpoints.jar"),
    ],
)
def test_what_cannot_work_is_refused_by_name(load, tmp_path, text, expected):
    (tmp_path / "endpoints.jar").touch()
    with pytest.raises(SettingsError, match=re.escape(expected)):
        load(text)


def test_secrets_and_permissive_switches_stay_out_of_snapshots(load):
    text = "management_key=hunter2\ninference_key=$$KEY$$\nkeystore_pass=hunter2"
    settings = load(text, {"disable_token_authorization": "true"}, KEY="hunter2")
    assert settings.inference_key.get_secret_value() == "hunter2"
    assert settings.snapshot_properties["inference_key"] == "$$KEY$$"
    assert not re.search("hunter2|disable_token", str(settings.snapshot_properties))


def test_torchserves_own_snapshot_is_restored_without_its_permissive_flags(snapshot, tmp_path):
    settings = restart(tmp_path)
    assert (settings.restored_from, settings.job_queue_size) == (snapshot, 7)
    first, second = settings.models
    assert (first.name, first.url, first.min_workers, first.max_batch_delay_ms) == ("m", "m1.mar", 0, None)
    assert (second.default_version, second.batch_size, second.max_batch_delay_ms) == (True, 4, 10)
    assert (settings.authorization, settings.enable_model_api) == ("tokens", False)
    assert all("never taken from a snapshot" in warning for warning in settings.warnings)
    assert load_properties(snapshot, environ={}).authorization == "off"  # Named, it is any other file.


@pytest.mark.parametrize("size", [0, 200, 700])
def test_a_damaged_snapshot_is_skipped_with_a_warning(snapshot, tmp_path, size):
    damaged = snapshot.with_name("30000101000000000-snapshot.cfg")
    damaged.write_bytes(snapshot.read_bytes()[:size])
    settings = restart(tmp_path)
    assert settings.restored_from == snapshot and str(damaged) in settings.warnings[0]


def test_an_edited_config_properties_beats_the_snapshots_settings_and_keeps_its_models(snapshot, tmp_path):
    (tmp_path / "config.properties").write_text("job_queue_size=9\nload_models=new.mar")
    os.utime(snapshot, (0, 0))
    settings = restart(tmp_path)
    assert (settings.job_queue_size, len(settings.models), settings.load_models) == (9, 2, ["new.mar"])
    assert "changed after the last snapshot" in settings.warnings[0]
    os.utime(tmp_path / "config.properties", (0, 0))
    assert restart(tmp_path).job_queue_size == 7


def test_turning_snapshots_off_also_stops_the_restore(snapshot, tmp_path):
    assert restart(tmp_path, snapshots="false").models == []


def test_only_models_that_the_snapshot_never_heard_of_are_added_to_it(snapshot, tmp_path):
    snapshot.write_text(snapshot.read_text() + "load_models=unregistered.mar\n")
    assert restart(tmp_path, load_models="unregistered.mar,new.mar").load_models == ["new.mar"]


@pytest.mark.parametrize("file", [FIXTURES / "config.properties", REAL_SNAPSHOT], ids=["config", "snapshot"])
def test_the_equivalent_toml_gives_the_same_settings(file, tmp_path):
    (tmp_path / "model-store").mkdir()
    flags = {"model_store": "model-store", "state_dir": "state"}
    original = load_properties(file, flags=flags, environ={}, cwd=tmp_path)
    (tmp_path / "same.toml").write_text(toml := to_toml(original))
    again = load_settings(tmp_path / "same.toml", environ={})
    assert again.model_dump() == original.model_dump(include=set(Settings.model_fields))
    assert "max_request_size" not in toml


def test_the_equivalent_toml_holds_no_key():
    assert to_toml(Settings(management_key="hunter2")) == "# Also set RELIGHT_MANAGEMENT_KEY.\n"


def test_the_command_that_converts_a_keystore_quotes_its_path(load):
    with pytest.raises(SettingsError, match=re.escape("openssl pkcs12 -in 'my keys.p12' ")):
        load("keystore=my keys.p12")


def test_a_switch_that_this_start_sets_is_not_reported_as_withheld(snapshot, tmp_path):
    warnings = restart(tmp_path, disable_token_authorization="true").warnings
    assert [warning.split()[0] for warning in warnings] == ["enable_model_api"]
