"""Chromium, driven through Playwright."""

import shutil
from contextlib import contextmanager

from tests.helpers.support import unavailable


@contextmanager
def chromium():
    names = ("chromium-headless-shell", "chromium", "google-chrome")
    if not (program := next(filter(None, map(shutil.which, names)), None)):
        unavailable(f"opens a page in a browser; install one of {', '.join(names)}")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program)
