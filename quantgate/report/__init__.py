"""These modules define a run's report, summarize it, and render it as a page."""
