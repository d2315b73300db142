"""Rewrites of a checkpoint that keep its function: powers of two, and zero padding."""
