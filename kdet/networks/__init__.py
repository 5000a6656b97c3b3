"""Functional graphs that know nothing of boxes."""

import keras  # noqa: F401  (first: see kdet.registration)
