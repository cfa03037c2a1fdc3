"""A restriction is honoured, or it stops the start."""

import re

import pytest

from app.config.load import load_settings
from app.config.settings import Settings, SettingsError
from app.config.torchserve.load import load_properties
from app.sources.urls import is_allowed

NO_TOKENS = "disable_token_authorization=true\n"


@pytest.fixture
def load(tmp_path):
    def load(text="", **variables):
        (tmp_path / "config.properties").write_text(text)
        return load_properties(environ=variables, cwd=tmp_path)

    return load


@pytest.mark.parametrize(
    ("text", "variables", "remedy"),
    [
        ("", {"TS_ALLOWED_URLS": "a"}, "enable_envvars_config=true and use_env_allowed_urls=true"),
        ("enable_envvars_config=true", {"TS_ALLOWED_URLS": "a"}, "use_env_allowed_urls=true"),
        ("enable_envvars_config=yes", {"TS_BLACKLIST_ENV_VARS": "A"}, "enable_envvars_config=true"),
        ("enable_envvars_config=true", {"TS_ALLOWED_URL": "a"}, "call it TS_ALLOWED_URLS"),
        ("", {"TS_TOKEN_EXPIRATION_MIN": "5"}, "call it TS_TOKEN_EXPIRATION_TIME_MIN"),
        ("", {"TS_TOKEN_EXPIRATION_TIME_MIN": "5"}, "Set token_expiration_min"),
        ("", {"TS_MAX_REQUEST_SIZE": "1000"}, "Set max_request_size"),
        ("", {"TS_ENABLE_GRPC_SSL": "true"}, "Set enable_grpc_ssl"),
        ("", {"TS_INFERENCE_ADDRESS": "https://127.0.0.1:1"}, "Set inference_address"),
        (NO_TOKENS, {"TS_DISABLE_TOKEN_AUTHORIZATION": "false"}, "Set disable_token_authorization"),
        ("enable_model_api=true", {"TS_ENABLE_MODEL_API": "false"}, "Set enable_model_api"),
        ("management_address=0.0.0.0:1", {"TS_MANAGEMENT_ADDRESS": "127.0.0.1:1"}, "Set management_address"),
        ("grpc_management_address=::", {"TS_GRPC_MANAGEMENT_ADDRESS": "::1"}, "Set grpc_management_address"),
        ("allowed_url=a", {}, "'allowed_url' would restrict nothing; the key is allowed_urls"),
        ("allowedUrls=a", {}, "the key is allowed_urls"),
        ("allow_urls=a", {}, "the key is allowed_urls"),
        ("TS_ALLOWED_URLS=a", {}, "the key is allowed_urls"),
        ("blacklist_env=A", {}, "the key is blacklist_env_vars"),
        ("inference-key=hunter2", {}, "the key is inference_key"),
        ("authorization=off\ninference_key=hunter2", {}, "inference_key would never be asked for"),
    ],
)
def test_a_restriction_that_would_be_ignored_stops_the_start(load, text, variables, remedy):
    with pytest.raises(SettingsError, match=re.escape(remedy)) as refusal:
        load(text, **variables)
    assert "hunter2" not in str(refusal.value)


@pytest.mark.parametrize(
    ("text", "variables"),
    [
        ("", {"TS_DISABLE_TOKEN_AUTHORIZATION": "true", "TS_INFERENCE_ADDRESS": "http://0.0.0.0:8080"}),
        ("", {"TS_ENABLE_MODEL_API": "false", "TS_MAX_REQUEST_SIZE": "100000000"}),
        ("", {"TS_AUTHKEY": "a", "TS_API_KEY": "a", "TS_CONFIG_FILE": "a", "TS_NODE_PROJECT": "a"}),
        ("allowed_urls=a", {"TS_ALLOWED_URLS": "a"}),
        ("disable_token_auth=true\nmetrics_format=prometheus\nNUM_WORKERS=1\nmanagement_port=1", {}),
    ],
)
def test_what_is_ignored_and_restricts_nothing_does_not_stop_it(load, text, variables):
    settings = load(text, **variables)
    assert (settings.authorization, settings.inference_address) == ("tokens", "http://127.0.0.1:8080")


def test_a_misspelt_restriction_in_an_earlier_snapshot_is_honoured(tmp_path):
    (folder := tmp_path / "logs/config").mkdir(parents=True)
    (folder / "20260101000000000-shutdown.cfg").write_text('allowed_url=a\nmodel_snapshot={"models": {}}')
    assert load_properties(restore=True, environ={}, cwd=tmp_path).allowed_urls == ["a"]


@pytest.mark.parametrize("key", ["limit_max_image_pixels", "enable_grpc_ssl"])
def test_only_a_clear_word_turns_a_guard_off(load, key):
    words = ["yes", "1", "ture", "false # for now", "FALSE", "no", "0"]
    assert [getattr(load(f"{key}={word}"), key) for word in words] == [True] * 4 + [False] * 3


@pytest.mark.parametrize(
    ("text", "fetches"),
    [
        ("management_address=http://0.0.0.0:8081", True),
        (NO_TOKENS, True),
        (NO_TOKENS + "inference_address=http://0.0.0.0:8080", True),
        (NO_TOKENS + "management_address=http://0.0.0.0:8081", False),
        (NO_TOKENS + "grpc_management_address=0.0.0.0", False),
        (NO_TOKENS + "inference_address=0.0.0.0:1\nmanagement_address=0.0.0.0:1", False),
        (NO_TOKENS + "management_address=0.0.0.0:1\nmanagement_key=a", True),
        (NO_TOKENS + "management_address=0.0.0.0:1\nallowed_urls=https://models.test/.*", True),
        ("allowed_urls=", False),
    ],
)
def test_by_default_a_remote_url_needs_a_management_key_or_loopback(load, text, fetches):
    allowed = load(text).allowed_urls
    assert is_allowed("https://models.test/m.mar", allowed) is fetches
    assert not is_allowed("hf:org/model", allowed)


def test_fixed_keys_are_asked_for_when_tokens_are_disabled(load):
    assert load(NO_TOKENS, RELIGHT_INFERENCE_KEY="a").authorization == "keys"
    assert load(NO_TOKENS + "authorization=keys").authorization == "keys"


def test_an_empty_key_is_not_taken_for_none(load):
    assert load(NO_TOKENS + "inference_key=$$KEY$$", KEY="").inference_key is not None  # `Keys` refuses it.


def test_a_list_of_variables_hides_each_of_them():
    assert Settings(blacklist_env_vars="A, B{1,2},[C,]").blacklist_env_vars == "A|B{1,2}|[C,]"


def test_an_error_quotes_no_password_or_signature():
    with pytest.raises(SettingsError, match=re.escape("'https://models.test/': expected a name")):
        load_settings(environ={"RELIGHT_ALLOWED_HOSTS": "https://me:hunter2@models.test/?sig=hunter2"})
