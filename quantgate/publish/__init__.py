"""Sends accepted weights to the Hub."""
