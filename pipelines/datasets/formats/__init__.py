"""A module for each annotation format, with `find(path)` and `read(path, problems)`.

`datasets/loading.py` has the table of readers, and `writers.py` that of writers.
"""
