class MetricsCacheKeyError(KeyError):
    """No metric has that name and type."""


class MetricsCacheTypeError(TypeError):
    """An argument has the wrong type."""


class MetricsCacheValueError(ValueError):
    """A unit does not suit its metric."""


class MetricsCacheIOError(OSError):
    """The file that declares the metrics cannot be read."""
