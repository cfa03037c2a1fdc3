"""Runs on the event loop: how many workers a model has, and their health."""
