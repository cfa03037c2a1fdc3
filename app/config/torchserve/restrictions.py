"""Restrictions that TorchServe would pass over in silence: misspelt keys, and variables that do not count."""

from collections.abc import Mapping

from app.config.address import join_host_port
from app.config.listen import is_local
from app.config.settings import Settings
from app.config.torchserve.translate import GUARDS, KNOWN_KEYS, switch
from app.config.validate import nearest

# Any value of these protects something.
PROTECTIONS = (
    *("allowed_urls", "allowed_hosts", "blacklist_env_vars"),
    *("inference_key", "inference_key_file", "management_key", "management_key_file"),
    *("private_key_file", "certificate_file", "keystore"),
)
_SAFE_WHEN_OFF = (
    "enable_model_api",
    "enable_metrics_api",
    "allow_absolute_paths",
    "install_py_dep_per_model",
)
_LIMITS = ("max_request_size", "max_archive_size", "max_archive_entries", "token_expiration_min")
_HTTP = ("inference_address", "management_address", "metrics_address")
_GRPC = ("grpc_inference_address", "grpc_management_address")
_ALIKE = 0.75  # As `allow_urls` is to `allowed_urls`, and `metrics_format` is not to `metrics_address`.


def meant_by(name: str) -> str:
    """The key that a property's or a variable's name is, or nearly is. Empty if there is none."""
    return nearest(name, sorted(KNOWN_KEYS), _ALIKE) or ""


def misspelt_restrictions(settings: Settings, properties: Mapping[str, str]) -> dict[str, str]:
    """The unknown keys that ask for more than these settings give, each with the key that was meant."""
    return {
        name: key
        for name, text in properties.items()
        if name not in KNOWN_KEYS and is_stricter(key := meant_by(name), text, settings, properties)
    }


def is_stricter(key: str, text: str, settings: Settings, properties: Mapping[str, str]) -> bool:
    """Whether `key=text` forbids something that these settings, made from these properties, allow."""
    if not text or text == properties.get(key):
        return False
    if key in PROTECTIONS:
        return True
    if key in GUARDS:
        return switch({key: text}, key) and not getattr(settings, key)
    if key in _SAFE_WHEN_OFF:
        return text.lower() != "true" and getattr(settings, key)
    if key in ("disable_token_authorization", "authorization"):
        return text.lower() not in ("true", "off") and settings.authorization == "off"
    if key in _LIMITS:
        return text.replace(".", "", 1).isdecimal() and float(text) < getattr(settings, key)
    if key in _GRPC and (actual := getattr(settings, key)):
        return is_local(join_host_port(text, 1)) and not is_local(actual)
    if key in _HTTP:
        actual = getattr(settings, key) or settings.inference_address
        lacks_tls = text.startswith("https:") and not actual.startswith("https:")
        return lacks_tls or (is_local(text) and not is_local(actual))
    return False
