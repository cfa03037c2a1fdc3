"""Load all of a saved model, from its own files alone."""

from workers.hub.loading.loader import Loader, fit_tokenizer, token_limit

__all__ = ["Loader", "fit_tokenizer", "token_limit"]
