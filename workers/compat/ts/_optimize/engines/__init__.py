"""Compiled engines for a CPU. A model is converted in another process, and the result is kept in a cache."""
