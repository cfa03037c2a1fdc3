"""Which key opens what."""

import json
import logging
import shutil
import stat
import time

import pytest

from app.config.settings import Settings, SettingsError
from app.service.access import Access, Keys
from workers.errors import ServingError

ALWAYS = {Access.OPEN, Access.PING}
JOBS = {Access.JOBS, Access.LIST_JOBS}
READING = {Access.PREDICT, Access.JOBS, Access.READ, Access.METRICS}
MANAGING = {Access.CHANGE, Access.TRACEBACKS, Access.LIST_JOBS}


@pytest.fixture
def make(tmp_path):
    return lambda **values: Keys(Settings(**{"state_dir": tmp_path / "state", **values}))


def opened_by(keys, secret=None):
    return {access for access in Access if keys.allows(access, secret and f"Bearer {secret}")} - {
        Access.TOKEN
    }


def refusal(call, *args):
    with pytest.raises(ServingError) as error:
        call(*args)
    return error.value


def tokens(tmp_path):
    entries = json.loads((tmp_path / "state/key_file.json").read_text())
    return {role: entry["key"] for role, entry in entries.items()}


def test_by_default_only_changes_need_a_key_which_is_private_unlogged_and_lasts(make, tmp_path, caplog):
    with caplog.at_level(logging.INFO, "relight"):
        keys = make()
    file = tmp_path / "state/management.key"
    assert stat.S_IMODE(file.stat().st_mode) == 0o600
    assert str(file) in caplog.text and file.read_text() not in caplog.text
    assert opened_by(keys) == ALWAYS | READING
    assert (
        opened_by(make(), file.read_text())
        == opened_by(keys, file.read_text())
        == ALWAYS | READING | MANAGING
    )
    assert refusal(keys.check, Access.CHANGE, None).status == 401
    assert refusal(keys.renew, "management").status == 404


def test_with_nowhere_to_keep_a_key_changes_are_off(make, tmp_path):
    (tmp_path / "state").touch()
    error = refusal(make().check, Access.CHANGE, "Bearer ")
    assert error.status == 403 and "RELIGHT_MANAGEMENT_KEY" in error.message


def test_an_inference_key_closes_everything_but_health(make, tmp_path):
    (tmp_path / "secret").write_bytes(b"\xef\xbb\xbfadmin\r\n")
    keys = make(inference_key="user", management_key_file=tmp_path / "secret")
    assert opened_by(keys) == ALWAYS
    assert opened_by(keys, "user") == ALWAYS | READING | JOBS
    assert opened_by(keys, "admin") == ALWAYS | READING | MANAGING
    assert not (tmp_path / "state").exists()


@pytest.mark.parametrize(
    ("header", "allowed"),
    [("bearer  key ", True), ("key", False), ("Basic key", False), ("Bearer", False), ("Bearer kéy", False)],
)
def test_only_a_bearer_header_counts(make, header, allowed):
    assert make(management_key="key").allows(Access.CHANGE, header) is allowed


def test_an_empty_key_stops_start_up_instead_of_opening_the_server(make):
    with pytest.raises(SettingsError, match="inference_key: a key must be"):
        make(inference_key=" ")


def test_each_token_opens_its_own_api_until_it_expires(make, tmp_path, monkeypatch):
    keys, issued = make(authorization="tokens"), tokens(tmp_path)
    free = ALWAYS | {Access.METRICS}
    assert opened_by(keys) == opened_by(keys, issued["API"]) == free
    assert opened_by(keys, issued["inference"]) == free | JOBS | {Access.PREDICT}
    assert opened_by(keys, issued["management"]) == free | JOBS | MANAGING | {Access.READ}
    later = time.time() + 3601
    monkeypatch.setattr(time, "time", lambda: later)
    error = refusal(keys.check, Access.PREDICT, f"Bearer {issued['inference']}")
    assert error.status == 400 and "expired" in error.message
    assert keys.allows(Access.TOKEN, f"Bearer {issued['API']}")


def test_a_fixed_key_is_neither_written_down_nor_renewed(make, tmp_path):
    keys = make(authorization="tokens", inference_key="user")
    assert tokens(tmp_path).keys() == {"management", "API"}
    assert "fixed" in refusal(keys.renew, "inference").message
    assert Access.PREDICT in opened_by(keys, "user")


def test_a_renewal_that_cannot_be_written_leaves_the_old_token_valid(make, tmp_path):
    keys, issued = make(authorization="tokens"), tokens(tmp_path)
    shutil.rmtree(tmp_path / "state")
    (tmp_path / "state").touch()
    assert "Cannot write" in refusal(keys.renew, "inference").message
    assert Access.PREDICT in opened_by(keys, issued["inference"])


def test_with_authorization_off_everything_is_open(make):
    assert opened_by(make(authorization="off")) == ALWAYS | READING | MANAGING


def test_a_refused_token_gets_torchserves_first_words_and_then_the_cause(make):
    keys = make(authorization="tokens")
    told = refusal(keys.check, Access.PREDICT, None).message
    assert told.startswith("Token Authorization failed. ") and "inference key" in told
    assert refusal(keys.check, Access.TOKEN, "Bearer wrong").message.startswith("Token Authentication failed")
