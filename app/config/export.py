"""Settings as the TOML that gives them."""

import tomli_w

from app.config.settings import Settings

_SECRETS = {"inference_key", "management_key", "api_key"}


def to_toml(settings: Settings) -> str:
    """Only what differs from the defaults. A key is never written; a comment says how to supply it."""
    values = settings.model_dump(
        mode="json", include=Settings.model_fields.keys() - _SECRETS, exclude_defaults=True
    )
    reminders = [f"# Also set RELIGHT_{key.upper()}.\n" for key in sorted(_SECRETS) if getattr(settings, key)]
    return "".join(reminders) + tomli_w.dumps(values)
