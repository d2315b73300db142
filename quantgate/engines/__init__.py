"""What serving engines load, refuse or misread."""
