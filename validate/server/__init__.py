"""These modules start, ask and judge an OpenAI-compatible server."""
