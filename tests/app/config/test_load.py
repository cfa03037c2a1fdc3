"""TOML and RELIGHT_* variables."""

import re
import tomllib
from pathlib import Path
from typing import Literal, get_args, get_origin

import pytest

from app.config.load import load_settings
from app.config.settings import ModelSettings, Settings, SettingsError
from app.config.state import state_dir

EXAMPLE = Path(__file__).parents[3] / "config.example.toml"


@pytest.fixture
def load(tmp_path, monkeypatch):
    """Load settings from `tmp_path/etc/relight.toml`, in the working directory `tmp_path`."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "etc").mkdir()

    def load(toml="", **variables):
        (tmp_path / "etc/relight.toml").write_bytes(toml if isinstance(toml, bytes) else toml.encode())
        return load_settings(environ={"RELIGHT_CONFIG": "etc/relight.toml", **variables})

    return load


def test_the_example_file_holds_the_defaults():
    assert Settings.model_validate(tomllib.loads(EXAMPLE.read_text())).model_dump() == Settings().model_dump()


def test_the_example_file_shows_every_setting_and_comments_out_only_those_without_a_default():
    active = tomllib.loads(EXAMPLE.read_text())
    everything = tomllib.loads(re.sub(r"^#(?=\S)", "", EXAMPLE.read_text(), flags=re.MULTILINE))
    Settings.model_validate(everything)
    assert everything.keys() == Settings.model_fields.keys()
    assert everything["models"][0].keys() == ModelSettings.model_fields.keys()
    unset = {key for key, value in Settings() if value is None}
    assert everything.keys() - active.keys() == unset | {"models", "model_overrides", "traffic"}


def test_variables_override_the_file_and_flags_override_both(load):
    settings = load("job_queue_size = 5\nupload_timeout = 6", RELIGHT_JOB_QUEUE_SIZE="7")
    assert (settings.job_queue_size, settings.upload_timeout) == (7, 6)
    assert (
        load_settings(flags={"job_queue_size": 9}, environ={"RELIGHT_JOB_QUEUE_SIZE": "7"}).job_queue_size
        == 9
    )


def words_of(kind):
    if get_origin(kind) is Literal:
        return get_args(kind)
    return () if get_origin(kind) is dict else [word for each in get_args(kind) for word in words_of(each)]


@pytest.mark.parametrize("section", [Settings, ModelSettings])
def test_a_choice_among_words_is_read_in_any_case(section):
    choices = {name: words_of(field.annotation) for name, field in section.model_fields.items()}
    assert choices["isolation"]
    for name, words in (choices | {"device": ["cuda:1"]}).items():
        for word in words:
            assert getattr(section.model_validate({name: f"{word.upper()} "}), name) == word


def test_config_toml_in_the_working_directory_is_the_default_file(load, tmp_path):
    (tmp_path / "config.toml").write_text("job_queue_size = 3")
    assert load_settings(environ={}).job_queue_size == 3
    assert load().job_queue_size == 100


@pytest.mark.parametrize(
    ("key", "text", "expected"),
    [
        ("load_models", "a.mar, b=c.mar,", ["a.mar", "b=c.mar"]),
        ("allowed_urls", '["https://a{1,3}/.*"]', ["https://a{1,3}/.*"]),
        ("allowed_urls", "[hH]ttps://a/.*", ["[hH]ttps://a/.*"]),
        ("models", '[{"url": "hf:org/name"}]', [ModelSettings(url="hf:org/name")]),
        ("grpc_max_connection_age_ms", '{"inference": 5}', {"inference": 5}),
        ("snapshots", "False", False),
        ("number_of_gpu", " 0 ", 0),
        ("model_store", "", None),
        ("management_address", "0.0.0.0:81", "http://0.0.0.0:81"),
        ("management_address", "HTTPS://[::1]/", "https://[::1]:443"),
    ],
)
def test_a_variable_can_hold_any_kind_of_setting(load, key, text, expected):
    assert getattr(load(**{f"RELIGHT_{key.upper()}": text}), key) == expected


def test_management_shares_the_inference_listener_only_when_both_are_given_one_address(load):
    same = Settings().inference_address
    assert load(RELIGHT_MANAGEMENT_ADDRESS=same).management_address == same
    assert (
        load(RELIGHT_MANAGEMENT_ADDRESS=f"{same}/", RELIGHT_INFERENCE_ADDRESS=same).management_address is None
    )


def test_the_variables_of_a_kubernetes_service_named_relight_are_not_settings(load):
    injected = {
        "RELIGHT_SERVICE_HOST": "192.0.2.1",
        "RELIGHT_SERVICE_PORT": "8000",
        "RELIGHT_SERVICE_PORT_HTTP": "8000",
        "RELIGHT_PORT": "tcp://192.0.2.1:8000",
        "RELIGHT_PORT_8000_TCP": "tcp://192.0.2.1:8000",
        "RELIGHT_PORT_8000_TCP_ADDR": "192.0.2.1",
        "RELIGHT_METRICS_PORT": "tcp://192.0.2.2:8082",
        "RELIGHT_METRICS_SERVICE_HOST": "192.0.2.2",
    }
    assert load(**injected) == load()


@pytest.mark.parametrize(
    ("toml", "variables", "expected"),
    [
        (
            "job_que_size = 1",
            {},
            "relight.toml: unknown setting job_que_size; the nearest valid key is job_queue_size",
        ),
        (
            '[[models]]\nurl = "a"\nbatchSize = 1',
            {},
            "models[0].batchSize; the nearest valid key is batch_size",
        ),
        ('[[models]]\nurl = "a"\nlog_level = "info"', {}, "goes above the first table"),
        ("batch_size = 4", {}, "goes in a [[models]] table"),
        ("job_queue_size = 0", {}, "job_queue_size = 0: expected greater than 0"),
        ("upload_timeout = inf", {}, "upload_timeout = inf"),
        ('isolation = "threads"', {}, "expected 'auto', 'thread' or 'process'"),
        ('device = "gpu"', {}, "expected auto, cpu, cuda, cuda:N or mps"),
        ('allowed_urls = ["("]', {}, "allowed_urls[0] = '(': not a regular expression"),
        ('metrics_address = "8082"', {}, "expected http://host:port"),
        ('metrics_address = "http://a:99999"', {}, "out of range"),
        ('cors_allowed_origin = "a\\nb"', {}, "one line of ASCII"),
        ('model_store = "absent"', {}, "absent is not a folder"),
        ('[[models]]\nname = "a"', {}, "models[0] needs a url"),
        ('[[models]]\nurl = "a"\nmin_workers = 2\nmax_workers = 1', {}, "min_workers above max_workers"),
        ('api_key = "a"\napi_key_file = "b"', {}, "both set"),
        ("a = ", {}, "relight.toml is not valid TOML"),
        ("a = " + "[" * 5000, {}, "not valid TOML"),
        ("a =\N{NO-BREAK SPACE}1", {}, "no-break spaces"),
        ("", {"RELIGHT_MODELSTORE": "x"}, "RELIGHT_MODELSTORE; the nearest valid one is RELIGHT_MODEL_STORE"),
        ("", {"RELIGHT_PORT": "9000"}, "uvicorn's --port"),
        ("", {"RELIGHT_JOB_QUEUE_SIZE": "many"}, "RELIGHT_JOB_QUEUE_SIZE: job_queue_size = 'many'"),
        ("", {"RELIGHT_MODELS": "a.mar"}, "RELIGHT_MODELS: not valid JSON"),
        ("", {"RELIGHT_CONFIG": "absent.toml"}, "absent.toml: No such file"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_mistake_is_named_with_its_remedy(load, toml, variables, expected):
    with pytest.raises(SettingsError, match=re.escape(expected)):
        load(toml, **variables)


def test_a_key_is_never_shown(load):
    with pytest.raises(SettingsError) as error:
        load("management_key = 123456")
    assert "123456" not in str(error.value)
    assert "hunter2" not in repr(load(RELIGHT_MANAGEMENT_KEY="hunter2"))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "latin-1"])
def test_a_file_reads_the_same_however_it_was_saved(load, encoding):
    assert load('load_models = ["café.mar"]  \r\n\r\n'.encode(encoding)).load_models == ["café.mar"]


def test_a_file_in_the_windows_code_page_keeps_its_punctuation(load):
    toml = 'models = [{ url = "m.mar", config = { prompt = "“5 €” …" } }]'
    assert load(toml.encode("cp1252")).models[0].config == {"prompt": "“5 €” …"}


def test_paths_start_at_the_file_that_holds_them_or_else_at_the_working_directory(load, tmp_path):
    etc = tmp_path / "etc"
    (etc / "store").mkdir()
    for file in "beside.mar", "both.mar", "store/both.mar":
        (etc / file).touch()
    toml = """
        model_store = "store"
        management_address = "unix:run/admin.sock"
        models = [
            {handler = "code/handler.py:Mine", weights = "w.pt", warmup = ["a.json"]},
            {handler = "image_classifier", weights = "/w.pt"},
            {url = "beside.mar", handler = "inside.py"}, {url = "both.mar"}, {url = "hf:org/name"},
        ]
    """
    settings = load(toml, RELIGHT_STATE_DIR="state")
    assert (settings.model_store, settings.state_dir) == (etc / "store", tmp_path / "state")
    assert settings.management_address == f"unix:{etc}/run/admin.sock"
    loose, built_in, *packed = settings.models
    assert (loose.handler, loose.weights) == (f"{etc}/code/handler.py:Mine", etc / "w.pt")
    assert loose.warmup == [etc / "a.json"]
    assert (built_in.handler, built_in.weights) == ("image_classifier", Path("/w.pt"))
    assert [model.url for model in packed] == [str(etc / "beside.mar"), "both.mar", "hf:org/name"]
    assert packed[0].handler == "inside.py"


def test_each_deployment_has_a_state_folder_of_its_own(load, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "xdg"))
    deployments = [load(), load_settings(environ={}), load_settings(environ={"RELIGHT_MODEL_STORE": "etc"})]
    folders = {state_dir(settings) for settings in deployments}
    assert len(folders) == 3 and {folder.parent for folder in folders} == {tmp_path / "xdg/relight"}
    assert state_dir(load("job_queue_size = 2")) == state_dir(deployments[0])
