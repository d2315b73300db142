"""The report of a run: its fields, its summary and its HTML page."""
