"""Recordings, from their bytes to their samples. Nothing here imports torch."""

MAX_PARTS = 1000  # The files that one recording may be joined from, and its changes of rate or channels.


class BadRecording(ValueError):
    """Its message is for the client."""
