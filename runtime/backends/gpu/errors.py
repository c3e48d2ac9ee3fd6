"""The backend errors that `backend="auto"` treats differently from a fault."""

from runtime.errors import BackendError


class NoGpuError(BackendError):
    """The machine has no NVIDIA driver or no visible GPU."""


class MissingPackageError(BackendError):
    """An optional package is not installed."""


class MissingEngineError(BackendError):
    """An engine is missing or unusable, and `build` is False."""
