"""Asks vLLM's own loader, with no GPU and no weights. `worker` and what it imports run in vLLM's environment."""
