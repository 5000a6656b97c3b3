"""A module for each export format. `export.py` has the table of them."""
