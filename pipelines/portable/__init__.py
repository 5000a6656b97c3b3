"""The formats that run without TensorFlow: how each is converted, quantised and run.

These modules know nothing of detectors, and import a converter only when they convert.
"""
