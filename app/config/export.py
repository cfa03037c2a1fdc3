"""Settings as the TOML that gives them."""

import tomli_w

from app.config.settings import SECRETS, Settings


def to_toml(settings: Settings) -> str:
    """Only what differs from the defaults. A key is never written; a comment says how to supply it."""
    values = settings.model_dump(
        mode="json", include=Settings.model_fields.keys() - SECRETS, exclude_defaults=True
    )
    reminders = [f"# Also set RELIGHT_{key.upper()}.\n" for key in sorted(SECRETS) if getattr(settings, key)]
    return "".join(reminders) + tomli_w.dumps(values)
