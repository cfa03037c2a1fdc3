"""Handlers in relight's own form: `predict`, with an optional `load` and `prepare`. Hub models are such."""
