"""Libraries that are optional here, and those that are not supported at all."""

import importlib
import shlex
import sys
from typing import Any


def require(module: str, needed_for: str) -> Any:
    """Import an optional library, or say how to install it."""
    package = module.partition(".")[0]
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        if (error.name or "").partition(".")[0] != package:
            raise  # It is installed, and something that it needs is not.
        command = f"{shlex.quote(sys.executable)} -m pip install {package}"  # `pip` may be another Python's.
        message = f"{package} is needed for {needed_for}. Install it with: {command}"
        raise ModuleNotFoundError(message, name=package) from None


def unsupported(vendor: str, what: str) -> ImportError:
    return ImportError(
        f"{what} is TorchServe's {vendor} integration, which relight does not provide. "
        f"Call {vendor} from a handler of your own instead."
    )
