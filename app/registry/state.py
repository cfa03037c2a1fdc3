"""The registry as data, from which a server that has crashed is made again."""

from pydantic import BaseModel

from app.config.settings import DefaultChoice, ModelSettings
from app.config.traffic import Split


class Entry(BaseModel):
    declared: ModelSettings
    from_api: bool


class RegistryState(BaseModel):
    models: list[Entry]
    startup_errors: dict[str, str]
    unopened: dict[str, list[ModelSettings]]
    choices: dict[str, DefaultChoice]
    configured: dict[str, str]
    traffic: dict[str, Split] = {}
