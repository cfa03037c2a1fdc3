from ts._libraries import unsupported

raise unsupported("DALI", __name__)
