"""When a fast path is compared with the plain one."""

CHECK_EVERY = 1024


class Schedule:
    """Calls 1, 2, 4 and so on are checked, and then one in `CHECK_EVERY`, since later inputs may differ."""

    def __init__(self) -> None:
        self.calls = 0

    def due(self) -> bool:
        self.calls += 1
        return self.calls.bit_count() == 1 or self.calls % CHECK_EVERY == 0
