"""What ends a run. A row's own failure is no exception: it goes into the output."""


class RunError(Exception):
    """The message names the cause and the remedy."""


class Refused(RunError):
    """The command must change before it can work."""


class Stopped(RunError):
    """The same command goes on once the cause has passed."""
