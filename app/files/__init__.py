"""Scoring a file's rows: the core that `relight run` and Ray Data's `Predictor` share."""
