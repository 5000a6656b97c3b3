"""The R-CNN family: detectors that classify and refine proposed regions."""
