"""The two ways in which a handler serves several batches at once. `modes.py` says which a worker needs."""
