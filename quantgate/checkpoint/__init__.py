"""Checkpoints on disk: lazy reading, shard writing, and one codec per format."""
