"""Exports, opened so that prediction and evaluation run what is shipped."""
