"""The one exception for mistakes that a user can put right."""


class InputError(ValueError):
    """A bad path, file or setting. The message names it and gives the cause."""
