"""What TorchServe handlers import, as relight provides it."""

__version__ = "0.12.0"  # The TorchServe release whose interface this is; handlers compare against it.
