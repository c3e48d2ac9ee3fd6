"""The errors that rfmatch raises. Each message is one line that names the cause."""


class Error(Exception):
    """The base class of every error that rfmatch raises."""


class InputError(Error, ValueError):
    """An image, mask, file or option is invalid."""


class ModelError(Error):
    """A model is missing or corrupt, or is not the one that extracted some features."""


class BackendError(Error):
    """A backend or a precision cannot run on this machine."""
