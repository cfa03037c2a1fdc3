"""Which parts of a request, or of a model's settings, are credentials. None of them is ever stored."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from workers.failures import hide_url_secrets
from workers.messages import Request
from workers.spec import ModelSpec

REMOVED = "[removed]"
MIN_SECRET_BYTES = 8  # A shorter value could stand in a body by chance, so it is not looked for there.
MIN_QUOTED_BYTES = 4  # The same for a failure's text, where a chance match spoils no replay.
MAX_SECRETS = 32  # That are looked for in one request. Each costs a pass over its body.
_MAX_SECRET_BYTES = 8192

# A header is rarely a model's input, so any of these words anywhere in its name is enough.
_HEADER = re.compile(
    rb"auth|cookie|token(?!s|iz)|key|secret|passw|credential|signature|session|jwt|bearer|assertion|oidc|csrf"
)
# A field or a setting often is one, as in `max_tokens` or `key_phrases`, so only the end of its name counts.
_NAME = re.compile(
    r"(^|_)(auth|authorization|bearer|cookie|credentials?|dsn|jwt|key|pass|pwd|session_?id|sig|signature|token)$"
    r"|(api_?key|secret|passw(or)?d|passphrase|(access|auth|api|refresh)token|access_?key(_?id)?)s?$"
)
_OF_TOKENIZER = re.compile(r"(^|_)(bos|eos|pad|unk|sep|cls|mask|stop|start|end|per)_token$")
_ASSIGNMENT = re.compile(r"(?<![\w.-])([\w.-]{1,64})=([^\s&;]+)")  # In a query or a connection string.
_SCHEME = re.compile(r"\b(Bearer|Basic) +[\w.~+/=-]{8,}")


def is_credential(name: str) -> bool:
    """Whether a field, a query's parameter, a setting or a variable of this name holds one."""
    words = re.sub(r"(?<=[a-z])(?=[A-Z])|[-. ]", "_", name[-100:]).lower()
    return bool(_NAME.search(words)) and not _OF_TOKENIZER.search(words)


def _is_credential_header(name: bytes, spared: Sequence[str]) -> bool:
    name = name.lower()
    return bool(_HEADER.search(name)) and all(name != each.lower().encode() for each in spared)


def secrets_in(request: Request, spared: Sequence[str] = (), shortest: int = MIN_SECRET_BYTES) -> list[bytes]:
    """The values of its credentials, whole and without a scheme or a cookie's name."""
    values = [value for name, value in request.headers if _is_credential_header(name, spared)]
    values += [field.data for field in request.fields if is_credential(field.name)]
    parts = [part for value in values for part in re.split(rb"[ ;,]", value[:_MAX_SECRET_BYTES])]
    found = [*values, *(part.partition(b"=")[2].strip(b'="') or part for part in parts)]
    return [each for each in dict.fromkeys(found) if shortest <= len(each) <= _MAX_SECRET_BYTES][:MAX_SECRETS]


def secrets_of_model(spec: ModelSpec) -> list[bytes]:
    """Those in its settings, which a failure's text may quote."""
    command = spec.command and {"arguments": list(spec.command.arguments), "env": spec.command.variables}
    found = _cleaned({"config": spec.yaml_config, "command": command})[1]
    values = (str(value).encode(errors="replace") for _, value in found)
    return [value for value in values if len(value) >= MIN_SECRET_BYTES]


def clean_request(
    request: Request, keys: Sequence[bytes], spared: Sequence[str] = ()
) -> tuple[Request, list[str]]:
    """The request without its credentials and the server's `keys`, and what was taken from it."""
    secrets, removed = [*keys, *secrets_in(request, spared)], []
    headers, fields = [], []
    for name, value in request.headers:
        clean = None
        if not _is_credential_header(name, spared):
            clean = clean_text(_without(value, secrets).decode("latin-1")).encode("latin-1")
            headers.append((name, clean))
        if clean != value:
            removed.append(f"header {name.decode('latin-1')}")
    for field in request.fields:
        kept = field._replace(name=text_without(field.name, secrets), data=_without(field.data, secrets))
        if not is_credential(field.name):
            fields.append(kept)
        if is_credential(field.name) or kept != field:
            removed.append(f"field {kept.name}")
    return replace(request, headers=headers, fields=fields, path=text_without(request.path, secrets)), removed


def _without(data: bytes, secrets: Iterable[bytes]) -> bytes:
    """In one pass, since a client could choose secrets that match each other's replacements."""
    present = sorted((secret for secret in secrets if secret in data), key=len, reverse=True)
    return re.sub(b"|".join(map(re.escape, present)), REMOVED.encode(), data) if present else data


def text_without(text: str, secrets: Iterable[bytes]) -> str:
    """The result is valid UTF-8."""
    return _without(text.encode(errors="backslashreplace"), secrets).decode(errors="replace")


def clean_text(text: str) -> str:
    """Without the login and the query of any URL, a bearer's token, or the value in `password=...`."""
    text = _SCHEME.sub(rf"\1 {REMOVED}", hide_url_secrets(text))
    return _ASSIGNMENT.sub(
        lambda found: f"{found[1]}={REMOVED}" if is_credential(found[1]) else found[0], text
    )


def clean_settings(settings: dict[str, Any]) -> tuple[dict[str, Any], list[str]]:
    """A model's settings without their credentials, and the names of those that had one."""
    clean, found = _cleaned(settings)
    return clean, list(dict.fromkeys(name for name, _ in found))


def _cleaned(settings: dict[str, Any]) -> tuple[dict[str, Any], list[tuple[str, Any]]]:
    found = []

    def clean(value: Any, path: str, is_secret: bool) -> Any:
        if isinstance(value, dict):
            return {k: clean(v, f"{path}.{k}", is_secret or is_credential(str(k))) for k, v in value.items()}
        if isinstance(value, list):  # In a command, a credential follows its flag.
            flags = [False, *(str(each).startswith("-") and is_credential(str(each)) for each in value)]
            return [clean(each, path, is_secret or flag) for each, flag in zip(value, flags, strict=False)]
        if value is None or isinstance(value, bool) or value == "{key}":  # The last is a placeholder.
            return value
        result = REMOVED if is_secret else clean_text(value) if isinstance(value, str) else value
        if is_secret or (isinstance(value, str) and result != value):
            found.append((path.removeprefix("."), value))
        return result

    return clean(settings, "", False), found
