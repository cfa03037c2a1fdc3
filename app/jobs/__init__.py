"""Durable jobs: predictions that are stored, answered with a 202, and run when their model has room.

A job is kept as the HTTP request that asked for it, and is run by that request's own route. So every protocol
has jobs, and a later release can run what an earlier one accepted.
"""
