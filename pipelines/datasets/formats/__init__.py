"""Annotation formats. `table.py` has the table of readers, and `writers.py` that of writers."""
