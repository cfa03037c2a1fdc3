"""What each key of config.properties means here, and which values restrict something."""

import importlib.util
import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from app.config.address import join_host_port
from app.config.environment import from_text, kinds_of
from app.config.listen import is_local
from app.config.settings import Settings, SettingsError, install_command
from app.config.torchserve import model_json
from app.config.validate import nearest, suggest_key

ANY_FILE = "file://.*"
ANY_URL = f"{ANY_FILE}|http(s)?://.*"

DEFAULTS: dict[str, Any] = {
    "inference_address": "http://127.0.0.1:8080",
    "management_address": "http://127.0.0.1:8081",
    "metrics_address": "http://127.0.0.1:8082",
    "load_models": [],
    "serve_example": False,
    "authorization": "tokens",
    "token_file": "key_file.json",
    "enable_model_api": False,
    "allow_absolute_paths": True,
    "isolation": "process",  # Its handlers were written to own a process.
}

_RENAMED = {f"ts_header_key_sequence_{part}": f"sequence_{part}_header" for part in ("id", "start", "end")}
_GRPC_PORTS = {"inference": "7070", "management": "7071"}
_GRPC_AGES = ("max_connection_age_ms", "max_connection_age_grace_ms")
_GRPC = {f"grpc_{role}_{part}" for role in _GRPC_PORTS for part in ("address", "port", *_GRPC_AGES)}
_INTEL = ("ipex_enable", "ipex_gpu_enable", "cpu_launcher_enable")
_NO_EFFECT = {
    *("vmargs", "number_of_netty_threads", "netty_client_threads", "async_logging", "prefer_direct_buffer"),
    *("use_native_io", "io_ratio", "model_server_home", "log_config", "plugins_path", "cpu_launcher_args"),
    *("keystore_pass", "keystore_type", "system_metrics_cmd"),
    "initial_distribution_port",
}
# What these ask for is always so; or TorchServe put them into its snapshot for itself.
_SATISFIED = {"ts_open_inference_protocol", "python", "tsConfigFile", "version"}
_SPECIAL = {
    *("models", "model_snapshot", "disable_token_authorization", "debug", "metrics_mode", "keystore"),
    *("log_files", "metric_time_interval"),
    *("cpp_log_config", "enable_envvars_config", "use_env_allowed_urls", *_INTEL, *_GRPC),
}
KNOWN_KEYS = {*Settings.model_fields, *_RENAMED, *_NO_EFFECT, *_SATISFIED, *_SPECIAL}
# Java reads every other word as false, and files that tools generate depend on it.
_THEIR_SWITCHES = {
    *("decode_input_request", "limit_max_image_pixels", "install_py_dep_per_model", "enable_grpc_ssl"),
    *("enable_model_api", "enable_metrics_api", "model_metrics_auto_detect", "disable_system_metrics"),
    *("disable_token_authorization", "debug", "enable_envvars_config", "use_env_allowed_urls", *_INTEL),
}
# But these protect something, so only a word that clearly says so turns them off.
GUARDS = ("limit_max_image_pixels", "enable_grpc_ssl")
_CLEARLY_OFF = ("false", "no", "off", "0")
_KEYS = ("inference_key", "management_key")

# TorchServe passes over a misspelt restriction in silence. We tell one by the keys below.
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
_HTTP_ADDRESSES = ("inference_address", "management_address", "metrics_address")
_GRPC_ADDRESSES = ("grpc_inference_address", "grpc_management_address")
_ALIKE = 0.75  # As `allow_urls` is to `allowed_urls`, and `metrics_format` is not to `metrics_address`.


def switch(properties: Mapping[str, str], key: str, default: str = "false") -> bool:
    text = properties.get(key) or default
    if text.lower() not in ("true", "false") and key not in _THEIR_SWITCHES:
        raise SettingsError(f"{key} = {text!r:.100}: expected true or false")
    return text.lower() not in _CLEARLY_OFF if key in GUARDS else text.lower() == "true"


def without_tokens(values: Mapping[str, Any]) -> str:
    """What `authorization` is when tokens are disabled. Fixed keys are no tokens, and are still asked for."""
    has_keys = any(key in values or f"{key}_file" in values for key in _KEYS)
    return "keys" if has_keys or values["authorization"] == "keys" else "off"


def log_folders(properties: Mapping[str, str], environ: Mapping[str, str]) -> dict[str, Any]:
    """Where the log files go. Metrics go to files unless `metrics_mode` asks for Prometheus alone."""
    if not switch(properties, "log_files", "true"):
        return {}
    folders = {"log_dir": environ.get("LOG_LOCATION") or "logs"}
    if properties.get("metrics_mode", "").lower() != "prometheus":
        folders["metrics_log_dir"] = environ.get("METRICS_LOCATION") or "logs"
    return folders


def to_values(properties: Mapping[str, str], cwd: Path) -> dict[str, Any]:
    """The values of `TorchServeSettings` that these properties set."""
    # An empty key is an error, and an empty allowed_urls allows nothing. Any other empty value is unset.
    given = {key: text for key, text in properties.items() if text or key in (*_KEYS, "allowed_urls")}
    _refuse_unsupported(given, cwd)
    warnings = _warnings(given)
    values = _plain(given) | _grpc(given, warnings)
    values.setdefault("api_initial_workers", values.get("default_workers_per_model", 0))
    if switch(given, "debug"):
        values["default_workers_per_model"] = 1
    if "metric_time_interval" in given:
        values["metric_time_interval"] = given["metric_time_interval"]
    if "models" in given:
        values["model_overrides"] = model_json.read_overrides(given["models"], warnings)
    if "model_snapshot" in given:
        values["models"], values["snapshot_workflows"] = model_json.read_snapshot(
            given["model_snapshot"], warnings
        )
    return values | {"warnings": warnings, "no_effect": sorted(given.keys() & _NO_EFFECT)}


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
    if key in _GRPC_ADDRESSES and (actual := getattr(settings, key)):
        return is_local(join_host_port(text, 1)) and not is_local(actual)
    if key in _HTTP_ADDRESSES:
        actual = getattr(settings, key) or settings.inference_address
        lacks_tls = text.startswith("https:") and not actual.startswith("https:")
        return lacks_tls or (is_local(text) and not is_local(actual))
    return False


def _plain(given: Mapping[str, str]) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for key, text in given.items():
        setting = _RENAMED.get(key, key)
        if setting in Settings.model_fields and key not in _SPECIAL:
            values[setting] = (
                switch(given, key) if bool in kinds_of(setting) else from_text(setting, text, key)
            )
    if values.get("default_workers_per_model") == "0":  # TorchServe's way to ask for the default.
        del values["default_workers_per_model"]
    if [name.lower() for name in values.get("load_models", []) if isinstance(name, str)] == ["standalone"]:
        values["load_models"] = []
    return values


def _grpc(given: Mapping[str, str], warnings: list[str]) -> dict[str, Any]:
    if importlib.util.find_spec("grpc") is None:
        if given.keys() & _GRPC:
            warnings.append(f"gRPC is configured but off; to turn it on: {install_command('grpc')}")
        return {}
    values: dict[str, Any] = {}
    for role, port in _GRPC_PORTS.items():
        host = given.get(f"grpc_{role}_address", "127.0.0.1")
        values[f"grpc_{role}_address"] = join_host_port(host, given.get(f"grpc_{role}_port", port))
        for age in _GRPC_AGES:
            if text := given.get(f"grpc_{role}_{age}"):
                values.setdefault(f"grpc_{age}", {})[role] = text
    return values


def _warnings(given: Mapping[str, str]) -> list[str]:
    unknown = [key for key in given if key not in KNOWN_KEYS]
    warnings = [f"{key!r:.100} is not used{suggest_key(key, KNOWN_KEYS - _SATISFIED)}" for key in unknown]
    warnings += [
        f"{key} = {text!r:.100} is read as {str(switch(given, key)).lower()}; write true or false"
        for key, text in given.items()
        if key in _THEIR_SWITCHES and text.lower() not in ("true", "false")
    ]
    if given.get("metrics_mode", "log").lower() not in ("log", "prometheus"):
        warnings.append(
            f"metrics_mode = {given['metrics_mode']!r:.100} is read as log; the other is prometheus"
        )
    return warnings


def _refuse_unsupported(given: Mapping[str, str], cwd: Path) -> None:
    for key in _INTEL:
        if switch(given, key):
            raise SettingsError(
                f"{key}=true asks for Intel's IPEX, which relight does not support; remove it"
            )
    if "cpp_log_config" in given:
        raise SettingsError(
            "cpp_log_config is for the C++ backend, which relight does not support; remove it"
        )
    if "plugins_path" in given and (jars := sorted((cwd / given["plugins_path"]).glob("*.jar"))):
        names = ", ".join(jar.name for jar in jars)
        raise SettingsError(f"plugins_path holds Java plugins, which relight does not support: {names}")
    if keystore := given.get("keystore"):
        raise SettingsError(_keystore_advice(keystore, given.get("keystore_type", "PKCS12")))


def _keystore_advice(keystore: str, kind: str) -> str:
    steps, keystore = [], shlex.quote(keystore)
    if kind.upper() != "PKCS12":
        target = "-destkeystore keystore.p12 -deststoretype PKCS12"
        steps.append(f"keytool -importkeystore -srckeystore {keystore} {target}")
        keystore = "keystore.p12"
    steps.append(f"openssl pkcs12 -in {keystore} -nodes -out server.pem")
    return (
        "relight reads PEM files, not a Java keystore. Convert it, then replace keystore "
        "with certificate_file=server.pem:\n  " + "\n  ".join(steps)
    )
