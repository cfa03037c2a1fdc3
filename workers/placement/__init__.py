"""Which device a worker gets, and whether it is a thread or a process."""
