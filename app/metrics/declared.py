"""TorchServe's `metrics_config` file: which metrics to export, and what to call their labels."""

from pathlib import Path
from typing import NamedTuple

import yaml
from pydantic import BaseModel, ConfigDict, ValidationError

from app.config.settings import SettingsError
from app.config.validate import first_problem
from app.metrics.catalog import TORCHSERVE
from app.metrics.series import Kind, Labels


class Declaration(NamedTuple):
    kind: Kind
    unit: str = ""
    label_names: tuple[str, ...] = ()

    def relabel(self, labels: Labels) -> Labels:
        """Give values the declared names by position, as TorchServe does, if there is one for each."""
        if len(labels) != len(self.label_names):
            return labels
        return tuple((name, value) for name, (_, value) in zip(self.label_names, labels, strict=True))


class Declared(NamedTuple):
    server: dict[str, Declaration]
    model: dict[str, Declaration]


DEFAULT = Declared(
    server={name: Declaration(kind) for name, (kind, _) in TORCHSERVE.items()},
    model={name: Declaration("gauge", "ms") for name in ("HandlerTime", "PredictionTime")},
)


class _MetricTable(BaseModel):
    model_config = ConfigDict(coerce_numbers_to_str=True, str_strip_whitespace=True)

    name: str
    unit: str | None = None
    dimensions: list[str] | None = None


_Section = dict[Kind, list[_MetricTable] | None] | None


class _File(BaseModel):
    model_config = ConfigDict(protected_namespaces=())

    ts_metrics: _Section = None
    model_metrics: _Section = None


def read_declared(path: Path | None) -> Declared:
    """What the file declares, in place of the default list. Raises SettingsError."""
    if path is None:
        return DEFAULT
    try:
        file = _File.model_validate(yaml.safe_load(path.read_bytes()) or {})
    except ValidationError as error:
        cause = first_problem(error) if error.errors()[0]["loc"] else "expected ts_metrics and model_metrics"
        raise SettingsError(f"metrics_config {path}: {cause}") from None
    # PyYAML raises the last two for a value that does not fit its tag.
    except (OSError, ValueError, yaml.YAMLError, RecursionError, LookupError, AttributeError) as error:
        raise SettingsError(f"metrics_config {path} cannot be read: {error}") from None
    return Declared(server=_by_name(file.ts_metrics), model=_by_name(file.model_metrics))


def _by_name(section: _Section) -> dict[str, Declaration]:
    return {
        entry.name: Declaration(kind, entry.unit or "", tuple(entry.dimensions or ()))
        for kind, entries in (section or {}).items()
        for entry in entries or ()
    }
