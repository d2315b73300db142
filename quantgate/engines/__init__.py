"""These modules say what serving engines load, refuse or misread."""
