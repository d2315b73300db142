"""Scores on the tasks of lm-evaluation-harness. Only `harness.py` imports that package."""
