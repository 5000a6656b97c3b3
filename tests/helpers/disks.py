"""A stand-in for a full disk."""

import resource
from contextlib import contextmanager


@contextmanager
def files_limited_to(size):
    """Writing past `size` bytes of any file fails. Python ignores the signal that comes with it."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
