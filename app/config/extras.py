"""Its importers are moving to app.config.settings."""

from app.config.settings import install_command as install_command
