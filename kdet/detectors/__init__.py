"""The `Detector` base class, its families and the table of models."""

import keras  # noqa: F401  (first: see kdet.registration)
