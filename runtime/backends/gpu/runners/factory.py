"""Selects the runner of each of a bundle's networks."""

from runtime.backends.gpu.cuda.stream import Stream
from runtime.backends.gpu.runners.base import NETWORK_NAMES, NetworkRunner
from runtime.backends.gpu.runners.onnx import OnnxRunner
from runtime.backends.gpu.runners.polar import PolarRunner, fits_polar_kernel
from runtime.backends.gpu.runners.tensorrt import ContextMemory, create_tensorrt_runner
from runtime.backends.polar_weights import load_polar_weights
from runtime.bundle import Bundle
from runtime.core.options import MatcherOptions

DEFAULT_PRECISION = "fp16"


def create_runners(
    stream: Stream, backend_name: str, bundle: Bundle, options: MatcherOptions
) -> tuple[dict[str, NetworkRunner], str]:
    """Return the runner of each network of `bundle`, and the precision that the backend reports.

    "tensorrt" runs every network as an engine. "cuda" runs a polar network in its own FP32 kernel, and the others on
    ONNX Runtime.

    Raises:
        BackendError: a runner cannot be created.
    """
    precision = options.precision or DEFAULT_PRECISION
    graph_names = [name for name in NETWORK_NAMES if bundle.has_graph(name)]
    runners: dict[str, NetworkRunner] = {}
    if backend_name == "tensorrt":
        memory = ContextMemory()
        for name in graph_names:
            runners[name] = create_tensorrt_runner(stream, memory, bundle, name, precision, options)
        return runners, precision

    weights = load_polar_weights(bundle)
    if weights is not None and fits_polar_kernel(weights):
        runners["descriptor"] = PolarRunner(stream, weights)
        graph_names.remove("descriptor")
    for name in graph_names:
        runners[name] = OnnxRunner(stream, bundle, name, precision)
    return runners, precision if graph_names else "fp32"
