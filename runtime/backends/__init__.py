"""The backends, and the selection of one."""

import logging

from runtime.backends.base import Backend
from runtime.backends.gpu import require_gpu
from runtime.backends.gpu.errors import MissingEngineError, MissingPackageError, NoGpuError
from runtime.backends.self_check import CROP_SIZE_PX, check_backend
from runtime.bundle import Bundle
from runtime.core.options import BACKEND_PRIORITY, MatcherOptions
from runtime.errors import BackendError

logger = logging.getLogger(__name__)


def create_backend(bundle: Bundle, options: MatcherOptions) -> Backend:
    """Create the backend that `options.backend` names, or for "auto" the first of `BACKEND_PRIORITY` that works.

    On a machine with a GPU, "auto" logs a warning with the cause if a backend fails, or if it ends on the CPU.

    Raises:
        BackendError: the named backend cannot run, or an engine is missing and `options.build` is False.
    """
    if options.backend != "auto":
        return _create_named_backend(options.backend, bundle, options)
    errors: dict[str, BackendError] = {}
    gpu_backend_names = () if options.precision == "int8" else BACKEND_PRIORITY[:-1]
    for name in gpu_backend_names:
        try:
            backend = _create_named_backend(name, bundle, options)
            if (options.max_side or CROP_SIZE_PX) >= CROP_SIZE_PX:  # a smaller max_side limits the engines' shapes
                check_backend(backend, bundle)
        except MissingEngineError:
            raise
        except NoGpuError as error:
            logger.debug("using the cpu backend: %s", error)
            break
        except BackendError as error:
            errors[name] = error
        else:
            _log_fallback(name, errors)
            return backend
    _log_fallback("cpu", errors)
    return _create_named_backend("cpu", bundle, options)


def _create_named_backend(name: str, bundle: Bundle, options: MatcherOptions) -> Backend:
    if name == "cpu":
        from runtime.backends.cpu.backend import CpuBackend

        return CpuBackend(bundle, options.precision, options.threads)
    require_gpu()
    from runtime.backends.gpu.backend import GpuBackend

    return GpuBackend(name, bundle, options)


def _log_fallback(selected_name: str, errors: dict[str, BackendError]) -> None:
    if not errors:
        return
    is_expected = selected_name != "cpu" and all(isinstance(error, MissingPackageError) for error in errors.values())
    names_by_cause: dict[str, list[str]] = {}
    for name, error in errors.items():
        names_by_cause.setdefault(str(error), []).append(name)
    causes = "; ".join(f"{' and '.join(names)} failed: {cause}" for cause, names in names_by_cause.items())
    logger.log(
        logging.INFO if is_expected else logging.WARNING, "using the %s backend, because %s", selected_name, causes
    )
