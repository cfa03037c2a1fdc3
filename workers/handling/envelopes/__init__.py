"""Envelopes: the formats that wrap a handler's rows and results. They are opened inside the worker.

The server imports this package at start-up, so NumPy is imported only by the functions that use it.
"""

# What a route may put in `Request.envelope`, besides the name of an envelope that is to replace the model's.
V1 = "v1"  # A request of KServe's v1 protocol.
V2 = "v2"  # An inference request of the Open Inference Protocol.
