"""Its importers are moving to app.config.settings."""

from app.config.settings import Split as Split
from app.config.settings import TrafficChoice as TrafficChoice
