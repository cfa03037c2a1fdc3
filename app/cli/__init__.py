"""The `relight` and `torchserve` commands."""
