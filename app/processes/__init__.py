"""Several server processes that act as one. Nothing here is used unless `processes` is above 1.

The owner holds the registry and decides where each worker runs. The followers mirror it. Every process
answers from its own workers, and forwards what they cannot take.
"""
