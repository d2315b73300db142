"""Hands accepted weights to the Hub, and keeps the history of nightly runs."""
