"""Fine-tunes that peft saved. The server imports `folders` too, so that must not import torch."""
