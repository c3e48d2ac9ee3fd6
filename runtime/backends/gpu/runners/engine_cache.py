"""The on-disk cache of TensorRT engines."""

import logging
import platform
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from runtime.backends.gpu import import_optional_package
from runtime.backends.gpu.errors import MissingEngineError
from runtime.backends.gpu.file_cache import compute_cache_key, get_cache_directory, read_cache_file, write_cache_file
from runtime.backends.gpu.runners import engine_builder
from runtime.backends.gpu.runners.engine_builder import Profile, import_tensorrt
from runtime.backends.sessions import import_onnxruntime
from runtime.bundle import Bundle
from runtime.errors import BackendError, InputError

CACHE_FORMAT_VERSION = 2  # engines of version 1 were not checked against the CPU

Engine = TypeVar("Engine")
logger = logging.getLogger(__name__)


class EngineCache:
    """Engines for one GPU. A file's name has a hash of everything on which its engine depends.

    Args:
        gpu_name: The GPU's name.
        compute_capability: Its compute capability, such as 87.
        allow_build: Whether a missing or unusable engine is built.
    """

    def __init__(self, gpu_name: str, compute_capability: int, allow_build: bool) -> None:
        trt = import_tensorrt()
        self._directory = get_cache_directory()
        self._compute_capability = compute_capability
        self._allow_build = allow_build
        self._platform_key = compute_cache_key(
            CACHE_FORMAT_VERSION,
            gpu_name,
            compute_capability,
            trt.__name__,
            trt.__version__,
            platform.system(),
            platform.machine(),
        )

    def get_engine_path(self, bundle: Bundle, graph_name: str, precision: str, profile: Profile) -> Path:
        """Return the file of an engine, whether or not it exists."""
        file_hashes = [bundle.file_hashes[name] for name in bundle.graphs[graph_name][precision]]
        key = compute_cache_key(file_hashes, profile, self._platform_key)
        return self._directory / f"{graph_name}-{precision}-{key}.engine"

    def load_or_build(
        self,
        bundle: Bundle,
        graph_name: str,
        precision: str,
        profile: Profile,
        load_engine: Callable[[bytes], Engine],
        check_engine: Callable[[bytes], None],
    ) -> Engine:
        """Return the loaded engine of a graph. One that is missing, corrupt or rejected by TensorRT is built.

        Args:
            bundle: The model.
            graph_name: One of its graphs.
            precision: The graph's precision.
            profile: The shapes of its inputs.
            load_engine: Deserializes an engine, or raises `BackendError`.
            check_engine: Raises `BackendError` to keep a new engine out of the cache.

        Raises:
            MissingEngineError: a build is needed, but not allowed.
            BackendError: the build or the check failed, or the cache directory is not writable.
        """
        graph_path = bundle.get_graph_path(graph_name, precision)
        path = self.get_engine_path(bundle, graph_name, precision, profile)
        cached_content = read_cache_file(path)
        if cached_content:
            try:
                return load_engine(cached_content)
            except BackendError as error:
                cause = f"is stale ({error})"
        elif path.exists():
            cause = "is corrupt"
        else:
            cause = "is missing for this model, max_side, GPU and TensorRT version"
        if not self._allow_build:
            raise MissingEngineError(f"engine {path} {cause}, and build=False; run 'rfmatch build {bundle.name}'")

        filelock = import_optional_package("filelock", "tensorrt")
        import_onnxruntime("the check of a new TensorRT engine")  # fails before the build rather than after it
        try:
            self._directory.mkdir(parents=True, exist_ok=True)
            with filelock.FileLock(self._directory / "build.lock"):
                content = read_cache_file(path)
                if content in (cached_content, b""):  # otherwise another process has just built it
                    logger.warning("building the %s engine of %s, because %s %s", graph_name, bundle.name, path, cause)
                    content = self._build_engine(graph_path, profile)
                    check_engine(content)
                    write_cache_file(path, content)
        except (OSError, InputError) as error:
            raise BackendError(f"cannot write to {self._directory} ({error}): set RFMATCH_CACHE") from error
        return load_engine(content)

    def _build_engine(self, graph_path: Path, profile: Profile) -> bytes:
        timings_path = self._directory / f"timings-{self._platform_key}"
        content, timings = engine_builder.build_engine(
            graph_path, profile, self._compute_capability, read_cache_file(timings_path)
        )
        write_cache_file(timings_path, timings)
        return content
