"""Where a deployment keeps what outlives a restart."""

import contextlib
import hashlib
import os
import re
import shutil
import sys
from pathlib import Path

from app.config.settings import Settings

_START_DIR = Path.cwd()  # Loading a model may move the process elsewhere for a while.


def state_dir(settings: Settings) -> Path:
    """This deployment's state folder. It may not exist, or be writable."""
    return settings.state_dir or default_state_dir(settings.model_store or _START_DIR)


def run_dir() -> Path | None:
    """The folder in which a supervised server leaves what its successor needs after a crash."""
    return Path(folder) if (folder := os.environ.get("RELIGHT_RUN_DIR")) else None


def surviving(file: Path) -> Path:
    """`file`, or after a crash the copy of it that the first server left, since `file` may be gone."""
    if (folder := run_dir()) is None:
        return file
    copy = folder / f"copy-{hashlib.sha256(bytes(file)).hexdigest()[:16]}"
    if copy.exists():
        return copy
    with contextlib.suppress(OSError):  # The caller's own read says what is wrong with it.
        shutil.copyfile(file, copy.with_suffix(".partial")).replace(copy)
    return file


def default_state_dir(deployment: Path, variant: str = "") -> Path:
    """A folder of its own for the deployment known by this path: its configuration file, or its store."""
    digest = hashlib.sha256(os.fsencode(f"{deployment}{variant}")).hexdigest()[:12]
    label = re.sub(r"[^A-Za-z0-9_-]+", "-", deployment.stem)[:40].strip("-") or "root"
    return _user_state_dir() / "relight" / f"{label}-{digest}"


def _user_state_dir() -> Path:
    if os.path.isabs(chosen := os.environ.get("XDG_STATE_HOME", "")):
        return Path(chosen)
    if not os.path.isabs(home := os.path.expanduser("~")):
        return Path("/var/lib")  # A container's user may have no home.
    return Path(home, "Library/Application Support" if sys.platform == "darwin" else ".local/state")
