"""Workflows: models and plain functions wired into a graph. Every node is a model of the registry."""
