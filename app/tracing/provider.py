"""Where spans go. The SDK reads the sampler, the resource, the limits and the endpoint for itself."""

from collections.abc import Mapping
from importlib.metadata import entry_points

from opentelemetry.sdk.resources import SERVICE_NAME, SERVICE_VERSION, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor

from app.config.extras import install_command
from app.config.settings import SettingsError
from workers import __version__

_OTLP = {"http/protobuf": "otlp_proto_http", "grpc": "otlp_proto_grpc"}


def new_provider(said: Mapping[str, str]) -> TracerProvider:
    """It is not made the global one, which belongs to the app that mounts ours, or to a handler."""
    resource = Resource.create()
    if str(resource.attributes[SERVICE_NAME]).startswith("unknown_service"):
        resource = resource.merge(Resource({SERVICE_NAME: "relight", SERVICE_VERSION: __version__}))
    provider = TracerProvider(resource=resource, shutdown_on_exit=False)
    for name in map(str.strip, (said.get("OTEL_TRACES_EXPORTER") or "otlp").split(",")):
        found = entry_points(
            group="opentelemetry_traces_exporter", name=_otlp(said) if name == "otlp" else name
        )
        if not found:
            raise SettingsError(f"there is no exporter {name!r}. For otlp, run: {install_command('tracing')}")
        # Its thread sends the spans, and its queue drops them when it is full.
        provider.add_span_processor(BatchSpanProcessor(next(iter(found)).load()()))
    return provider


def _otlp(said: Mapping[str, str]) -> str:
    protocol = said.get("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL") or said.get("OTEL_EXPORTER_OTLP_PROTOCOL")
    if protocol and protocol not in _OTLP:
        raise SettingsError(f"the OTLP protocol must be {' or '.join(_OTLP)}, not {protocol!r}")
    return _OTLP[protocol or "http/protobuf"]
