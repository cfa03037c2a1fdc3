"""The certificate that every TLS listener shares."""

import logging
import shlex
import ssl
import subprocess
import tempfile
import time
from pathlib import Path

from app.config.files import write_private
from app.config.settings import Settings, SettingsError
from app.config.state import state_dir

log = logging.getLogger("relight.config")

_VALID_DAYS = 825  # The most that macOS accepts.
_RENEW_AFTER_S = 365 * 24 * 3600


def pem_paths(settings: Settings) -> tuple[Path, Path]:
    """Return the certificate chain and its private key, which may be one file. With none set, self-sign."""
    if settings.certificate_file:
        return settings.certificate_file, settings.private_key_file or settings.certificate_file
    certificate, key = (state_dir(settings) / f"self-signed.{kind}" for kind in ("crt", "key"))
    try:
        if not (key.exists() and certificate.exists()) or _is_old(certificate):
            _self_sign(certificate, key)
    except (OSError, subprocess.SubprocessError) as error:
        raise SettingsError(
            f"TLS needs certificate_file and private_key_file; making a self-signed pair failed: {error}"
        ) from None
    log.warning("No certificate_file is set, so TLS uses the self-signed %s", certificate)
    return certificate, key


def server_context(settings: Settings) -> ssl.SSLContext:
    certificate, key = pem_paths(settings)

    def refuse_password() -> str:  # OpenSSL would otherwise wait for one at the terminal.
        command = f"openssl pkey -in {shlex.quote(str(key))} -out key.pem"
        raise SettingsError(f"{key} is encrypted; decrypt it with: {command}")

    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    try:
        context.load_cert_chain(certificate, key, password=refuse_password)
    except OSError as error:
        raise SettingsError(
            f"Cannot use certificate_file {certificate} with private_key_file {key}; "
            f"they must be a matching pair in PEM form: {error}"
        ) from None
    return context


def _is_old(certificate: Path) -> bool:
    return time.time() - certificate.stat().st_mtime > _RENEW_AFTER_S


def _self_sign(certificate: Path, key: Path) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        command = f"openssl req -x509 -newkey rsa:2048 -nodes -keyout key -out crt -days {_VALID_DAYS}"
        names = "-subj /CN=localhost -addext subjectAltName=DNS:localhost,IP:127.0.0.1,IP:::1"
        subprocess.run(f"{command} {names}".split(), cwd=scratch, check=True, capture_output=True, timeout=60)
        certificate.unlink(missing_ok=True)  # Never an old certificate beside a new key.
        write_private(key, Path(scratch, "key").read_text())
        write_private(certificate, Path(scratch, "crt").read_text())
