from ts._libraries import unsupported

raise unsupported("vLLM", __name__)
