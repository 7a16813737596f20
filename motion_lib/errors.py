"""The error that a user can fix."""


class InputError(ValueError):
    """A file, flag or setting cannot be used. The message names it and says what to do."""
