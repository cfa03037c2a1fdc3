"""The one form in which the registry is saved, and from which every server starts."""

import logging
import re
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ValidationError

from app.config.files import read_text
from app.config.settings import DefaultChoice, ModelSettings, SettingsError, WorkflowSettings
from app.config.traffic import TrafficChoice
from app.config.validate import first_problem

log = logging.getLogger("relight.config")

KEPT = 10

Occasion = Literal["startup", "snapshot", "shutdown"]


class Configured(BaseModel):
    """What has become of the configuration's models and workflows while the server ran."""

    models: list[ModelSettings] = []
    workflows: list[WorkflowSettings] = []
    node_workers: dict[str, tuple[int, int]] = {}  # The least and the most, for each workflow's nodes.
    digests: dict[str, str] = {}  # By name, of what the configuration first said about the model.
    errors: dict[str, str] = {}  # Start-up errors that opening these would not give again.


class Saved(BaseModel):
    """What the API has changed. Stored snapshots must keep opening, so a new field needs a default."""

    format: Literal[1]
    models: list[ModelSettings]
    workflows: list[WorkflowSettings] = []
    choices: dict[str, DefaultChoice] = {}
    traffic: dict[str, TrafficChoice] = {}
    # It stands in for the configuration. Only the server that replaces a crashed one is given it.
    configured: Configured | None = None

    @classmethod
    def nothing(cls) -> "Saved":
        return cls(format=1, models=[])


class JsonFormat:
    """Numbered files in a folder, each holding a `Saved`."""

    def __init__(self, folder: Path, *, for_crashes: bool = False) -> None:
        self._folder = folder
        self.for_crashes = for_crashes  # Then the folder is a temporary one, which may be cleaned.

    def read(self) -> Saved | None:
        for file in self._newest_first():
            try:
                return Saved.model_validate_json(read_text(file))
            except (SettingsError, ValidationError) as error:
                log.warning("Skipped the damaged snapshot %s: %s", file, first_problem(error))
        return None

    def contents(self, saved: Saved) -> Saved:
        return saved if self.for_crashes else saved.model_copy(update={"configured": None})

    def render(self, saved: Saved, occasion: Occasion) -> tuple[Path, str] | None:
        """The next file and its text, or None if it would say nothing new."""
        files = self._newest_first()
        if occasion == "shutdown" or (saved == Saved.nothing() and not files):
            return None
        number = int(files[0].stem) + 1 if files else 1
        return self._folder / f"{number:010}.json", saved.model_dump_json(indent=2, exclude_defaults=True)

    def replaced_by(self, file: Path) -> list[Path]:
        return [path for path in self._newest_first() if path <= file][KEPT:]

    def _newest_first(self) -> list[Path]:
        try:
            paths = sorted(self._folder.iterdir(), reverse=True)
        except OSError:
            return []
        return [path for path in paths if re.fullmatch(r"\d{10}\.json", path.name)]
