"""Turns what a run recorded into findings."""
