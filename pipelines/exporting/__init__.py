"""A module for each export format. `export.py` numbers the versions."""
