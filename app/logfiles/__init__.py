"""Where log lines go: standard error, and the five files that TorchServe keeps under `logs/`."""
