"""The `torchserve` command."""
