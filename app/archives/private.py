"""The files that stay out of an archive unless a flag names them. An archive gets passed around."""

import os
import re
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from app.config.files import read_text
from app.config.paths import absolute
from app.config.settings import SECRETS, Settings, SettingsError
from app.config.torchserve.files import SNAPSHOT_NAME, parse_properties

MAX_SCANNED_BYTES = 2**20  # From the start of each file.

_SERVERS = "a server's own"
_NAMES = {  # Each is matched against the end of a file's path.
    "a key or a password": (
        r"[^/]*\.(key|p12|pfx|jks|keystore|env)|id_(rsa|dsa|ecdsa|ed25519)(_sk)?|key_file\.json[^/]*"
        r"|credentials(\.json)?|secrets\.(json|toml|ya?ml)|huggingface/(token|stored_tokens)"
    ),
    "a log": r"[^/]*\.log(\.[\d.-]+)?(\.(gz|txt|partial))?|nohup\.out",
    _SERVERS: (
        rf"config\.properties[^/]*|config\.toml[^/]+|{SNAPSHOT_NAME.pattern}|snapshots/\d{{10}}\.json"
        r"|crashes/(last-end\.json|suspect-[^/]*)|self-signed\.crt|jobs/jobs\.(db[^/]*|lock)"
    ),
}
_PRIVATE_KEY = re.compile(
    # PEM, also inside a JSON string. Code that only mentions the first line has no key after it.
    rb"-----BEGIN [A-Z0-9 ]*PRIVATE KEY(?: BLOCK)?-----[ \t]*(?:[\r\n]|\\[rn])(?:\s|\\[rn])*[\w+/]"
    rb"|PuTTY-User-Key-File-\d: "
)
# How DER begins for PKCS #1 and #8, an elliptic-curve key and PKCS #12; and how a Java keystore does.
_BINARY_KEY = re.compile(
    rb"\x30(?:[\x00-\x7f]|\x81.|\x82..)\x02\x01(?:\x00[\x02\x30]|\x01\x04|\x03\x30)|\xfe\xed\xfe\xed",
    re.DOTALL,
)
# Hugging Face, DVC, git-annex and Kubernetes keep ordinary files in hidden folders, and link to them.
_LINKED_STORES = re.compile(r"/(\.cache|\.dvc/cache|\.git/annex|\.\.[\d_.]+)(?=/)")
_PATH_SETTINGS = (
    *(f"{key}_file" for key in SECRETS),
    "token_file",
    "private_key_file",
    "keystore",
    "state_dir",
)
_TELLING_SETTINGS = {*SECRETS, *_PATH_SETTINGS, "keystore_pass", "model_store", "inference_address"}
_CONFIG_SUFFIXES = (".toml", ".properties", ".cfg")


class PrivateFiles:
    """Judges a path by its name, its contents, where it leads, and what a server's settings say of it."""

    def __init__(self, environ: Mapping[str, str]) -> None:
        self._servers: set[Path] = set()  # With links resolved.
        self._seen: set[Path] = set()
        self._note({key: environ.get(f"RELIGHT_{key.upper()}") for key in _PATH_SETTINGS}, Path.cwd())
        self._read_settings_in(Path.cwd())

    def add(self, path: Path) -> None:
        """Take this for a server's own, whatever it holds."""
        self._servers.add(_real(path))

    def why(self, path: Path) -> str:
        """Why this file or folder is private, or nothing if it is not."""
        if path.name.startswith("."):
            return "hidden"
        self._read_settings_in(path.parent)
        real = _real(path)
        if path.is_symlink() and _is_hidden_from(real, _real(path.parent)):
            return "a link to a hidden file"
        if real in self._servers:
            return _SERVERS
        if os.path.isdir(real):
            return "a virtual environment" if os.path.exists(real / "pyvenv.cfg") else ""
        for reason, names in _NAMES.items():
            if any(re.search(rf"/({names})$", str(each), re.IGNORECASE) for each in (path, real)):
                return reason
        if _server_settings(real):
            return _SERVERS
        return "a private key" if _holds_a_key(real) else ""

    def _read_settings_in(self, folder: Path) -> None:
        """Keys and state may be kept under any name, which only the settings tell."""
        if folder not in self._seen:
            self._seen.add(folder)
            for file in (file for suffix in _CONFIG_SUFFIXES for file in folder.glob(f"*{suffix}")):
                self._note(_server_settings(file), folder)

    def _note(self, settings: Mapping[str, Any], folder: Path) -> None:
        named = [value for key in _PATH_SETTINGS if isinstance(value := settings.get(key), str) and value]
        self._servers |= {_real(absolute(value, folder)) for value in named if "\0" not in value}


def _real(path: Path) -> Path:
    return Path(os.path.realpath(path))


def _is_hidden_from(target: Path, folder: Path) -> bool:
    """Whether the way from `folder` to `target` leads through anything hidden."""
    way = target.relative_to(os.path.commonpath([target, folder]))
    return "/." in _LINKED_STORES.sub("", f"/{way}")


def _server_settings(file: Path) -> dict[str, Any]:
    """What the file holds, if it configures a server. A model may have a TOML file of its own."""
    if file.suffix not in _CONFIG_SUFFIXES or not os.path.isfile(file):
        return {}
    settings: dict[str, Any]
    try:
        settings = tomllib.loads(text := read_text(file))
    except SettingsError:
        return {}
    except (ValueError, RecursionError):  # The lines of a broken TOML file read as properties, too.
        settings = parse_properties(text.replace("\\u", "u").replace("\0", ""))
    is_default = file.name == "config.toml" and settings.keys() <= Settings.model_fields.keys()
    return settings if is_default or settings.keys() & _TELLING_SETTINGS else {}


def _holds_a_key(file: Path) -> bool:
    if not os.path.isfile(file):  # Reading a pipe would never end.
        return False
    with file.open("rb") as source:
        head = source.read(MAX_SCANNED_BYTES)
    return bool(_BINARY_KEY.match(head) or _PRIVATE_KEY.search(head))
