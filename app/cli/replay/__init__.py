"""`relight replay`: run a kept failure again, debug it, export it, or write a test for it."""
