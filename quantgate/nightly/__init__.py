"""The history of nightly runs, and the search for regressions in it."""
