from ts._libraries import unsupported

raise unsupported("DeepSpeed", __name__)
