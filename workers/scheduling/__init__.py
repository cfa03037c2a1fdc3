"""Runs in a worker's thread: which jobs run, and when."""
