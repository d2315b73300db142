"""These modules work out a model's blocks, shapes and names from its config alone."""
