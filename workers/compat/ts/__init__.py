"""What TorchServe handlers import, as relight provides it."""

from ts import _telemetry

__version__ = "0.12.0"  # The TorchServe release whose interface this is; handlers compare against it.

# Every process of ours imports this package first, and so does a handler's test that has no server.
_telemetry.opt_out()
