"""Other ecosystems' weights."""
