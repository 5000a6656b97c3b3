"""Detectors that score and refine a fixed grid of anchors, put together from parts."""
