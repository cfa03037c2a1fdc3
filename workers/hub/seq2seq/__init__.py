"""Run a model that has an encoder and a decoder on OpenVINO, under transformers' own `generate`.

The engine only computes scores. Beams, sampling, suppressed tokens and every other rule stay transformers',
so they cannot differ from what the model does on torch.
"""
