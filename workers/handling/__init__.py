"""Runs beside the handler, and is the same in a thread and in a child."""
