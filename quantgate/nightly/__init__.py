"""These modules keep the history of nightly runs, and look for regressions in it."""
