"""The ways to call a loaded handler. `modes.py` chooses one for each worker.

inline:       one batch at a time, in the worker's thread. The steps of continuous batching run this way too.
overlapping:  many calls at once, on one event loop.
staged:       one batch at a time, while helper processes prepare the next ones.
"""
