"""The one form in which the registry is saved, and from which every server starts."""

from typing import Literal

from pydantic import BaseModel

from app.config.settings import DefaultChoice, ModelSettings, WorkflowSettings
from app.config.split import TrafficChoice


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
