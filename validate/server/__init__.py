"""Starts, asks and judges an OpenAI-compatible server."""
