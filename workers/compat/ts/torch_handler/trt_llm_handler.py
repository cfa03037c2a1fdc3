from ts._libraries import unsupported

raise unsupported("TensorRT-LLM", __name__)
