"""Solvers, and the one loop that takes a model through them block by block."""
