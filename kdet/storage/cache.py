"""The folder for results that are slow to make and safe to delete."""

import hashlib
import os
from pathlib import Path

import platformdirs


def cache_folder(kind: str) -> Path:
    """Under KDET_CACHE, or else the user's cache folder. `kind` carries the format version."""
    return Path(os.environ.get("KDET_CACHE") or platformdirs.user_cache_dir("kdet"), kind)


def file_key(path: Path) -> str:
    """A name for what is made from a file. It changes when the file is written to."""
    status = path.stat()
    stamp = f"{status.st_size}:{status.st_mtime_ns}:{status.st_ctime_ns}".encode()
    return hashlib.sha256(os.fsencode(path.resolve()) + stamp).hexdigest()[:32]
