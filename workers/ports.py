"""A port for a program that we start, which binds it itself."""

import socket


def free_port() -> int:
    """It is free on loopback now. Another socket may take it before the program binds it."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])
