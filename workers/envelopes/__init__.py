"""Envelopes: the formats that wrap a handler's rows and results. They are opened inside the worker.

The server imports this package at start-up, so NumPy is imported only by the functions that use it.
"""
