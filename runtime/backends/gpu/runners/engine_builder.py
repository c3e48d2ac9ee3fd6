"""Builds TensorRT engines. One code path serves TensorRT 10.3 to 11, and TensorRT-RTX."""

from collections import deque
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from runtime.backends.gpu import import_optional_package
from runtime.backends.gpu.errors import MissingPackageError
from runtime.backends.gpu.runners.base import BATCH_SIZES
from runtime.bundle import Bundle
from runtime.errors import BackendError

MIN_TENSORRT_VERSION = (10, 3)
MIN_FRAME_SIDE = 8
OPT_FRAME_SHAPE = (480, 640)
DEFAULT_MAX_ENGINE_SIDE = 2048  # if max_side is None
MAX_LOG_MESSAGE_COUNT = 10


class ShapeRange(NamedTuple):
    """The shapes that an engine accepts for one input."""

    min_shape: tuple[int, ...]
    opt_shape: tuple[int, ...]
    max_shape: tuple[int, ...]


Profile = dict[str, ShapeRange]


@cache
def import_tensorrt() -> Any:
    """Return the module `tensorrt`, or `tensorrt_rtx` if only that is installed.

    Raises:
        BackendError: neither is installed, the import failed, or the version is too old.
    """
    try:
        trt = import_optional_package("tensorrt", "tensorrt")
    except MissingPackageError as error:
        try:
            return import_optional_package("tensorrt_rtx", "tensorrt")
        except MissingPackageError:
            raise error from None
    if tuple(map(int, trt.__version__.split(".")[:2])) < MIN_TENSORRT_VERSION:
        raise BackendError(f"TensorRT {trt.__version__} is too old: install 10.3 or later")
    return trt


def is_tensorrt_rtx() -> bool:
    """Return whether `import_tensorrt` returns TensorRT-RTX."""
    return import_tensorrt().__name__ == "tensorrt_rtx"


@cache
def get_logger() -> Any:
    """Return the process's one TensorRT logger. Its `messages` are the latest warnings and errors."""
    trt = import_tensorrt()

    class Logger(trt.ILogger):  # type: ignore[name-defined]
        def __init__(self) -> None:
            trt.ILogger.__init__(self)
            self.messages: deque[str] = deque(maxlen=MAX_LOG_MESSAGE_COUNT)

        def log(self, severity: Any, message: str) -> None:
            if int(severity) <= int(trt.ILogger.Severity.WARNING):
                self.messages.append(" ".join(message.split()))

    return Logger()


def make_tensorrt_error(action: str) -> BackendError:
    """Return the error for a failed `action`, with TensorRT's latest message, which it consumes."""
    messages = get_logger().messages
    cause = f": {messages[-1]}" if messages else ""
    messages.clear()
    return BackendError(f"TensorRT could not {action}{cause}")


def get_optimization_profile(bundle: Bundle, graph_name: str, max_side: int | None) -> Profile:
    """Return the shapes of each input of a graph, for frames of up to `max_side` pixels a side."""
    if graph_name == "detector":
        side = max_side or DEFAULT_MAX_ENGINE_SIDE
        opt_shape = (1, 1, *(min(opt_side, side) for opt_side in OPT_FRAME_SHAPE))
        return {"frame": ShapeRange((1, 1, MIN_FRAME_SIDE, MIN_FRAME_SIDE), opt_shape, (1, 1, side, side))}
    pattern = bundle.config.pattern if graph_name == "descriptor" else bundle.config.verifier_pattern
    assert pattern is not None
    batch_shape = (BATCH_SIZES[graph_name], len(pattern))
    input_names = ["patches"] if graph_name == "descriptor" else ["first", "second"]
    return dict.fromkeys(input_names, ShapeRange((1, len(pattern)), batch_shape, batch_shape))


def build_engine(graph_path: Path, profile: Profile, compute_capability: int, timings: bytes) -> tuple[bytes, bytes]:
    """Build a strongly typed engine, whose precision is that of the graph's own types.

    Args:
        graph_path: The ONNX file.
        profile: The shapes of its inputs.
        compute_capability: That of the GPU, such as 87.
        timings: A serialized timing cache, or no bytes.

    Returns:
        The serialized engine, and the timing cache with the additions of this build.

    Raises:
        BackendError: the build failed.
    """
    trt = import_tensorrt()
    try:
        builder = trt.Builder(get_logger())
    except TypeError as error:  # the bindings raise this when the library returns no builder
        raise make_tensorrt_error("create a builder") from error
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    parser = trt.OnnxParser(network, get_logger())
    if not parser.parse_from_file(str(graph_path)):
        raise make_tensorrt_error(f"parse {graph_path}")
    optimization_profile = builder.create_optimization_profile()
    for name, shapes in profile.items():
        optimization_profile.set_shape(name, shapes.min_shape, shapes.opt_shape, shapes.max_shape)
    builder_config = builder.create_builder_config()
    builder_config.add_optimization_profile(optimization_profile)
    builder_config.clear_flag(trt.BuilderFlag.TF32)
    if is_tensorrt_rtx():
        _configure_rtx_build(builder_config, compute_capability)
    timing_cache = builder_config.create_timing_cache(timings)
    builder_config.set_timing_cache(timing_cache, ignore_mismatch=False)
    engine = builder.build_serialized_network(network, builder_config)
    if engine is None:
        raise make_tensorrt_error(f"build {graph_path}")
    return bytes(engine), bytes(timing_cache.serialize())


def _configure_rtx_build(rtx_config: Any, compute_capability: int) -> None:
    rtx = import_tensorrt()
    rtx_config.set_flag(rtx.BuilderFlag.REQUIRE_USER_ALLOCATION)  # an engine that allocates cannot be captured
    # By default it builds for a set of GPUs that excludes Turing.
    rtx_config.num_compute_capabilities = 1
    target = getattr(rtx.ComputeCapability, f"SM{compute_capability}", rtx.ComputeCapability.CURRENT)
    rtx_config.set_compute_capability(target, 0)
