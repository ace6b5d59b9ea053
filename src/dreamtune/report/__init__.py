"""report.html: one file that shows a run to anyone with a browser."""
