"""Applies `workers/policies` to the pools, on the event loop. It acts only by setting their targets."""
