"""Each command has a module here, beside what they share: the run folder, jobs and results."""
