"""These modules turn recipes, suites and overrides into typed settings."""
