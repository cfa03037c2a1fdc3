"""Failures that outlast the server, and the requests that caused them. `store.py` needs no server."""
