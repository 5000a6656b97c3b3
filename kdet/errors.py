"""The one exception for mistakes that a user can put right, and help in wording its message."""

from collections.abc import Sequence


class InputError(ValueError):
    """A bad path, file or setting. The message names it and gives the cause."""


def listed(names: Sequence[str], most: int = 8) -> str:
    if len(names) > most:
        return f"{', '.join(names[:most])} and {len(names) - most} more"
    return ", ".join(names) or "none"
