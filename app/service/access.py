"""Who may make which call."""

import contextlib
import enum
import hmac
import json
import logging
import math
import secrets
import string
import time
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import cached_property
from pathlib import Path

from app.config.files import read_secret, read_text, write_private
from app.config.settings import Settings, SettingsError
from app.config.state import run_dir, state_dir
from app.failures.credentials import MIN_SECRET_BYTES
from workers.errors import BadRequest, ServingError
from workers.messages import Headers

log = logging.getLogger("relight.config")


class Access(enum.IntEnum):
    OPEN = enum.auto()
    PING = enum.auto()
    PREDICT = enum.auto()
    JOBS = enum.auto()  # Following and cancelling them. Each is shown only to its own key and to management.
    LIST_JOBS = enum.auto()  # Its id is all that guards a job that was made with no key.
    READ = enum.auto()  # Listing and describing models.
    METRICS = enum.auto()
    CHANGE = enum.auto()
    TRACEBACKS = enum.auto()  # And all else that comes from an exception, or names a path on the server.
    TOKEN = enum.auto()


class InvalidKey(ServingError):
    status = 401
    wire_type = "InvalidKeyException"


class NoTokens(ServingError):
    status = 404
    wire_type = "ResourceNotFoundException"


# The roles whose keys are accepted, under their names in key_file.json. An access that is not listed is open.
_Rules = dict[Access, tuple[str, ...]]
_TOKEN_RULES: _Rules = {
    Access.PREDICT: ("inference",),
    Access.JOBS: ("inference", "management"),
    Access.LIST_JOBS: ("inference", "management"),
    Access.READ: ("management",),
    Access.CHANGE: ("management",),
    Access.TRACEBACKS: ("management",),
    Access.TOKEN: ("API",),
}
_MANAGEMENT_RULES: _Rules = dict.fromkeys(
    [Access.CHANGE, Access.TRACEBACKS, Access.LIST_JOBS], ("management",)
)
_INFERENCE_RULES: _Rules = dict.fromkeys(
    [Access.PREDICT, Access.JOBS, Access.LIST_JOBS, Access.READ, Access.METRICS], ("inference", "management")
)
_KEPT_TOKENS = "tokens.json"
_ROLES = ("management", "inference", "API")
_IN_WORDS = (string.ascii_letters + string.digits).encode()
_SPACE_OUT = bytes(byte if byte in _IN_WORDS else ord(" ") for byte in range(256))


@dataclass(frozen=True, repr=False)
class _Key:
    secret: str
    expires_at: float = math.inf
    fixed: bool = False  # Configured, so never renewed or written down.

    @cached_property
    def words(self) -> set[bytes]:
        return _words(self.secret.encode())


class Keys:
    """The keys of one server. Creating it may write a key file."""

    def __init__(self, settings: Settings) -> None:
        self._tokens = settings.authorization == "tokens"
        self._lifetime_s = settings.token_expiration_min * 60
        self._token_file = settings.token_file or state_dir(settings) / "key_file.json"
        self._keys = {role: key for role in _ROLES if (key := _configured_key(settings, role))}
        self._other_secrets = [read_secret(settings, name) or "" for name in ("webhook_key", "job_database")]
        self._rules: _Rules = {}
        if self._tokens:
            self._rules = _TOKEN_RULES
            self._issue_tokens()
        elif settings.authorization == "keys":
            self._rules = _MANAGEMENT_RULES | (_INFERENCE_RULES if "inference" in self._keys else {})
            if "management" not in self._keys and (key := _generated_key(management_key_file(settings))):
                self._keys["management"] = key
        elif "management" in self._keys:
            log.warning("Authorization is off, so the configured management key is not asked for")
        # No shorter header can hold a key. Renewing changes nothing here, since all tokens are equally long.
        self._shortest = min((len(key.secret) for key in self._keys.values()), default=math.inf)

    @property
    def secrets(self) -> list[bytes]:
        """What is taken out of anything that is stored. A short key could be any word, and is left in."""
        found = [key.secret for key in self._keys.values()] + self._other_secrets
        return [secret.encode() for secret in found if len(secret) >= MIN_SECRET_BYTES]

    def allows(self, access: Access, authorization: str | None) -> bool:
        roles = self._rules.get(access)
        if roles is None:
            return True
        key = self._presented(roles, authorization)
        return key is not None and time.time() < key.expires_at

    def roles_for(self, access: Access) -> tuple[str, ...]:
        """Whose keys allow it, with the one that a refusal names first. It is empty if it needs no key."""
        return self._rules.get(access, ())

    def check(self, access: Access, authorization: str | None) -> None:
        """Raise a ServingError unless this Authorization header allows the access."""
        if self.allows(access, authorization):
            return
        roles = self._rules[access]
        if roles[0] not in self._keys:
            raise InvalidKey(
                "This call is off because the server has no management key; set RELIGHT_MANAGEMENT_KEY",
                status=403,
            )
        if self._presented(roles, authorization):
            message = f"The {roles[0]} key has expired; GET /token?type={roles[0]} with the API key renews it"
        else:
            message = f"This call needs the {roles[0]} key, sent as the header Authorization: Bearer KEY"
        if not self._tokens:
            raise InvalidKey(message)
        # TorchServe's clients expect this status, and match on these first words.
        failed = "Authentication" if access is Access.TOKEN else "Authorization"
        raise InvalidKey(f"Token {failed} failed. {message}", status=400)

    def is_key(self, authorization: str | None) -> bool:
        """Whether this Authorization header has any of the server's keys, expired or not."""
        return self._presented(_ROLES, authorization) is not None

    def name_of(self, authorization: str | None) -> str:
        """The role of the key in this header, which outlasts a token's renewal. It is empty for no key."""
        roles = ("management", "inference") if self._rules else ()
        return next((role for role in roles if self._presented((role,), authorization)), "")

    def without_keys(self, headers: Headers) -> Headers:
        """The headers that may go further: those that hold none of the server's keys."""
        long_enough = [value for _, value in headers if len(value) >= self._shortest]
        if not (long_enough and self._is_in(b" ".join(long_enough))):
            return headers
        return [header for header in headers if not self._is_in(header[1])]

    def renew(self, role: str) -> None:
        """Replace one token. The old one stays valid if the new one cannot be written down."""
        if not self._tokens:
            raise NoTokens("This server issues no tokens")
        if role not in ("inference", "management"):
            raise BadRequest("The parameter type must be inference or management")
        if self._keys[role].fixed:
            raise BadRequest(f"The {role} key is fixed by the configuration, and cannot be renewed")
        renewed = self._keys | {role: self._new_token(role)}
        try:
            self._write_tokens(renewed)
        except OSError as error:
            raise ServingError(f"Cannot write {self._token_file}: {error.strerror}") from None
        self._keys = renewed

    def _presented(self, roles: tuple[str, ...], authorization: str | None) -> _Key | None:
        scheme, _, secret = (authorization or "").strip().partition(" ")
        if scheme.lower() != "bearer" or not secret.isascii():
            return None
        for role in roles:
            if (key := self._keys.get(role)) and hmac.compare_digest(key.secret, secret.strip()):
                return key
        return None

    def _is_in(self, text: bytes) -> bool:
        # Words are looked up by their hashes first, since the time of a search would tell of a near miss.
        words = _words(text)
        return any(key.words <= words and key.secret.encode() in text for key in self._keys.values())

    def _new_token(self, role: str) -> _Key:
        return _Key(_new_secret(), math.inf if role == "API" else time.time() + self._lifetime_s)

    def _issue_tokens(self) -> None:
        if self._keys.keys() >= {"inference", "management"}:  # Nothing to renew, so nothing to write.
            self._keys.setdefault("API", self._new_token("API"))
            return
        known = _tokens_before_restart() | self._keys
        self._keys = {role: known.get(role) or self._new_token(role) for role in _ROLES}
        try:
            self._write_tokens(self._keys)
        except OSError as error:
            raise SettingsError(
                f"Cannot write the keys to {self._token_file}: {error.strerror}. Set RELIGHT_TOKEN_FILE, "
                "or fix the keys with RELIGHT_INFERENCE_KEY and RELIGHT_MANAGEMENT_KEY"
            ) from None
        log.info("Token authorization is on; the keys are in %s", self._token_file)

    def _write_tokens(self, keys: dict[str, _Key]) -> None:
        entries = {role: _entry(key) for role, key in keys.items() if not key.fixed}
        write_private(self._token_file, json.dumps(entries, indent=2) + "\n")
        if folder := run_dir():
            kept = {role: [keys[role].secret, keys[role].expires_at] for role in entries}
            with contextlib.suppress(OSError):  # The next server would issue new ones.
                write_private(folder / _KEPT_TOKENS, json.dumps(kept))


def _words(text: bytes) -> set[bytes]:
    return set(text.translate(_SPACE_OUT).split())


def _tokens_before_restart() -> dict[str, _Key]:
    """Clients keep their tokens when the supervisor starts the server again."""
    with contextlib.suppress(OSError):
        if folder := run_dir():
            kept = json.loads((folder / _KEPT_TOKENS).read_bytes())
            return {role: _Key(*fields) for role, fields in kept.items()}
    return {}


def management_key_file(settings: Settings) -> Path:
    """Where a generated management key is kept."""
    return state_dir(settings) / "management.key"


def _entry(key: _Key) -> dict[str, str]:
    if math.isinf(key.expires_at):
        return {"key": key.secret}
    expiry = datetime.fromtimestamp(key.expires_at, UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")
    return {"key": key.secret, "expiration time": expiry}


def _new_secret() -> str:
    return secrets.token_hex(16)


def _configured_key(settings: Settings, role: str) -> _Key | None:
    setting = f"{role.lower()}_key"
    if (secret := read_secret(settings, setting)) is None:
        return None
    if not (secret and secret.isascii() and secret.isprintable()):
        file = getattr(settings, f"{setting}_file")
        raise SettingsError(f"{file or setting}: a key must be one line of ASCII, and not empty")
    return _Key(secret, fixed=True)


def _generated_key(file: Path) -> _Key | None:
    """Keep the key of the last run, so that scripts go on working after a restart."""
    try:
        secret = read_text(file).strip() if file.exists() else ""
        if not (secret and secret.isascii() and secret.isprintable()):
            secret = _new_secret()
            write_private(file, secret)
    except (OSError, SettingsError) as error:
        log.warning(
            "Calls that change anything are off: no management key is configured, and one cannot be kept "
            "in %s (%s). Set RELIGHT_MANAGEMENT_KEY or RELIGHT_STATE_DIR",
            file,
            error,
        )
        return None
    log.info("The management key is in %s", file)
    return _Key(secret, fixed=True)
