"""Checks that read the files and run nothing."""
