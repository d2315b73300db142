"""Runs the checkpoint and its references on the probes."""
