"""The folder for results that are slow to make and safe to delete."""

import os
from pathlib import Path

import platformdirs


def cache_folder(kind: str) -> Path:
    """Under KDET_CACHE, or else the user's cache folder. `kind` carries the format version."""
    return Path(os.environ.get("KDET_CACHE") or platformdirs.user_cache_dir("kdet"), kind)
