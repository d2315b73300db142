"""These modules read and write checkpoints, with one codec for each format."""
