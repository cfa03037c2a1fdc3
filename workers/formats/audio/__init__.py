"""Recordings, from their bytes to their samples. Nothing here imports torch."""

MAX_PARTS = 1000  # The files that one recording may be joined from, and its changes of rate or channels.
MAX_FRAME_BYTES = 2048  # In a frame of MP3, or of AAC in two channels.


class BadRecording(ValueError):
    """Its message is for the client."""
