"""Helpers: while the model runs one batch, other processes prepare the next ones.

    worker: the model, and a thread for each helper
       fork server: a copy of the loaded worker, which does nothing but fork
          helpers: run the handler's `prepare`, or its `preprocess`

Importing this imports neither torch nor numpy, since a handler need not use them.
"""
