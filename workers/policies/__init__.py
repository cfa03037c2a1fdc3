"""When models sleep, wake, grow and shrink. Pure functions, with no clock, I/O or lock."""
