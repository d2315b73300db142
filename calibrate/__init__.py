"""Text to token samples, and the activation statistics that solvers need."""
