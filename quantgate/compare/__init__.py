"""Scores several checkpoints against one source, and says whether they differ."""
