"""`python -m app.cli.torchserve`."""

from app.cli.torchserve.command import main

main()
