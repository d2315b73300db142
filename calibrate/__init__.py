"""These modules turn text into token samples, and gather the statistics of activations that solvers need."""
