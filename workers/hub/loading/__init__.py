"""Load all of a saved model, from its own files alone."""
