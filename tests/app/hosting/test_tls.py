"""Certificates that can and cannot be used."""

import subprocess

import pytest

from app.config.settings import Settings, SettingsError
from app.hosting.tls import pem_paths, server_context


@pytest.fixture(scope="module")
def pems(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pems")
    for command in (
        "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=a -keyout key -out crt",
        "pkey -in key -aes128 -passout pass:secret -out encrypted",
        "pkcs12 -export -in crt -inkey key -passout pass:changeit -out keystore",
        "pkcs12 -in keystore -nodes -out converted -passin pass:changeit",
    ):
        subprocess.run(["openssl", *command.split()], cwd=folder, check=True, capture_output=True)
    return folder


def test_an_ec_key_and_a_keystore_converted_as_advised_both_load(pems):
    assert server_context(Settings(certificate_file=pems / "crt", private_key_file=pems / "key"))
    assert server_context(Settings(certificate_file=pems / "converted"))


@pytest.mark.parametrize(
    ("key", "expected"), [("encrypted", "is encrypted"), ("keystore", "PEM"), ("absent", "No such file")]
)
def test_a_key_that_cannot_be_used_is_explained(pems, key, expected):
    with pytest.raises(SettingsError, match=expected):
        server_context(Settings(certificate_file=pems / "crt", private_key_file=pems / key))


def test_a_self_signed_pair_is_made_once(tmp_path):
    settings = Settings(state_dir=tmp_path)
    made = [path.read_text() for path in pem_paths(settings)]
    assert server_context(settings) and [path.read_text() for path in pem_paths(settings)] == made
