"""Its importers are moving to app.config.settings."""

from app.config.settings import ELASTIC_OPTIONS as ELASTIC_OPTIONS
from app.config.settings import OPTIONS as OPTIONS
from app.config.settings import with_options as with_options
