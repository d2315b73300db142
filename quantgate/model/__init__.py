"""These modules describe a model, read it from disk, and run its blocks one at a time."""
