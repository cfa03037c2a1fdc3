"""Handlers in plain Python, whose annotations say how to read a request and write its reply."""
