"""Following one request. OpenTelemetry is imported only if its variables ask for traces."""

import logging
from collections.abc import Mapping
from typing import TYPE_CHECKING

from app.config.settings import SettingsError, install_command

if TYPE_CHECKING:
    from app.tracing.spans import Tracer

log = logging.getLogger("relight")

_TURN_IT_ON = ("OTEL_EXPORTER_OTLP_ENDPOINT", "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT", "OTEL_TRACES_EXPORTER")


def open_tracer(environ: Mapping[str, str]) -> "Tracer | None":
    """A platform may set these variables for every program, so a problem with them stops no server."""
    said = {name: value.strip().lower() for name, value in environ.items() if name.startswith("OTEL_")}
    is_off = said.get("OTEL_SDK_DISABLED") == "true" or said.get("OTEL_TRACES_EXPORTER") == "none"
    if is_off or not any(map(said.get, _TURN_IT_ON)):
        return None
    try:
        from app.tracing.spans import Tracer, new_provider

        return Tracer(new_provider(said))
    except ImportError as error:
        log.warning("Tracing is off, since %s is missing. Run: %s", error.name, install_command("tracing"))
    except (SettingsError, ValueError) as error:
        log.warning("Tracing is off: %s", error)
    return None
