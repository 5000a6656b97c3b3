"""Numbered exports, and the table of their formats."""

import tempfile
from pathlib import Path

from kdet.detectors.base import Detector
from kdet.errors import InputError
from kdet.factory import load_model
from kdet.pipelines.exporting.darknet_files import write_darknet
from kdet.pipelines.exporting.saved_model import write_saved_model
from kdet.pipelines.inference.served import versions
from kdet.storage.reading import StrPath

# Each takes a detector, and a folder that it makes.
FORMATS = {"savedmodel": write_saved_model, "darknet": write_darknet}


def export(model: Detector | StrPath, out: StrPath, format: str = "savedmodel") -> Path:
    """Write `out/<next version number>/`, as TF Serving expects it, and return that path."""
    if format not in FORMATS:
        raise InputError(f"unknown format {format!r}; use {' or '.join(FORMATS)}")
    detector = load_model(model)
    if detector.tile:
        raise InputError(
            "this model works on tiles, and an export would see whole images and give other "
            "boxes. Use the model itself with kdet predict, or train with --tile 0"
        )
    out = Path(out)
    out.mkdir(parents=True, exist_ok=True)
    # A server that watches `out` must never see half a version.
    with tempfile.TemporaryDirectory(dir=out, prefix=".export-") as scratch:
        staged = Path(scratch, "model")
        FORMATS[format](detector, staged)
        newest = max((int(path.name) for path in versions(out)), default=0)
        return staged.rename(out / str(newest + 1))
