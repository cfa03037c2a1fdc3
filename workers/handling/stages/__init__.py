"""Stages: while the model runs one batch, helpers prepare the next and a thread encodes the last.

    worker: the model, and a thread for each helper
       template: a fork of the loaded worker, which does nothing but fork
          helpers: run the handler as far as its `preprocess`

Nothing here imports torch, since a handler need not use it.
"""
