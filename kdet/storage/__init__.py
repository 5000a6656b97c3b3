"""Local and remote paths, reading users' files, atomic writes and the cache."""
