"""`kdet eval` and its report."""
