"""These modules hold the solvers, and take a model through them block by block."""
