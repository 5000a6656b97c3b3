"""The files that `kdet predict` writes. Nothing is overwritten."""
