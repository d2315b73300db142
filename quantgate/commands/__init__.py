"""One module for each command, and what they share: the run folder, jobs and results."""
