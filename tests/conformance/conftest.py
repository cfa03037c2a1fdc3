"""Black-box checks that hold for TorchServe 0.12.0 and for any drop-in replacement.

    pytest tests/conformance                                # relight's torchserve command
    SERVER_CMD=/path/to/torchserve pytest tests/conformance  # any other

Servers are shared within a module, and tests do not depend on each other's order.
"""

import pytest

from tests.conformance.harness import Server


@pytest.fixture(scope="module")
def server():
    """A server with no models, no token checks and the model API switched on."""
    with Server() as running:
        yield running
