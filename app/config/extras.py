"""The optional parts of an install."""

import shlex
import sys


def install_command(extra: str) -> str:
    """It names this Python: a bare `pip` may be another environment's, and would look for us on PyPI."""
    return f"{shlex.quote(sys.executable)} -m pip install 'relight[{extra}]'"
