from ts._libraries import unsupported

raise unsupported("PiPPy", __name__)
