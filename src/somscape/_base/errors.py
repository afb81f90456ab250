"""The error for invalid input."""


class InputError(ValueError):
    """The data, a file or a setting is wrong; the message names the cause and the fix."""


class InputTypeError(InputError, TypeError):
    """A value is of a type that is no number, for which scikit-learn expects a TypeError."""
