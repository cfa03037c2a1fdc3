"""A handler in a thread or in a child, behind one interface."""
