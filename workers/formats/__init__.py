"""Conversions between bytes and values, which the server shares with the workers."""
