"""One module per protocol. Each turns a request into a job and a reply into a response.

`table.py` gives each of their handlers its paths, its listener and its key.
"""
