"""From recipes, suites and overrides to typed settings."""
