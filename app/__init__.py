"""The server: settings, the model registry, the APIs and the commands."""
