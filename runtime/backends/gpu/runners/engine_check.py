"""The check of a new engine against the FP32 graph on the CPU, on inputs from the sample image."""

import cv2
import numpy as np

from runtime import samples
from runtime.backends.gpu.cuda.memory import allocate_tensor
from runtime.backends.gpu.cuda.stream import Stream
from runtime.backends.gpu.pyramid import Pyramid
from runtime.backends.gpu.runners.base import NetworkRunner
from runtime.backends.gpu.runners.engine_builder import Profile
from runtime.backends.gpu.sampling import PatchSampler, pack_keypoints
from runtime.backends.gpu.selection import DeviceKeypoints
from runtime.backends.sessions import create_session
from runtime.bundle import Bundle
from runtime.core.config import SamplingPattern
from runtime.core.tolerances import TOLERANCES
from runtime.errors import BackendError
from runtime.images import to_grey

SAMPLE_SIZE = (320, 240)  # width, height
PATCH_COUNT = 64
MIN_CORNER_DISTANCE_PX = 8
VALUE_PERCENTILE = 99.9  # a detector's direction is ill-conditioned at the few pixels where it has no length


def check_runner(
    stream: Stream, runner: NetworkRunner, bundle: Bundle, graph_name: str, precision: str, profile: Profile
) -> None:
    """Run the engine of `runner` on sample inputs, and compare it with ONNX Runtime.

    Raises:
        BackendError: an output is outside the parity tolerance, or ONNX Runtime cannot be imported.
    """
    inputs = _create_inputs(stream, bundle, graph_name, profile)
    session = create_session(bundle.get_graph_path(graph_name, "fp32"), None)
    output_names = [output.name for output in session.get_outputs()]
    expected = dict(zip(output_names, session.run(None, inputs), strict=True))

    # An output that the engine does not write stays NaN.
    arrays = inputs | {name: np.full_like(values, np.nan) for name, values in expected.items()}
    tensors = {name: stream.create_tensor(values) for name, values in arrays.items()}
    run_network = runner.bind(tensors)
    run_network()
    failures = []
    for name in output_names:
        metric, error, tolerance = _compare_output(name, stream.read_tensor(tensors[name]), expected[name], precision)
        if not error <= tolerance:
            failures.append(f"{name}: {metric} is {error:.2g}, tolerance {tolerance:g}")
    if failures:
        raise BackendError(
            f"the {precision} {graph_name} engine of {bundle.name} differs from the CPU's FP32 result, "
            f"and was rejected: {'; '.join(failures)}"
        )


def _compare_output(name: str, actual: np.ndarray, expected: np.ndarray, precision: str) -> tuple[str, float, float]:
    """Return the metric's name, the error and its tolerance. The error is NaN if a value is not finite."""
    tolerances = TOLERANCES[precision]
    if name == "descriptors":
        return "1 - cosine", float(np.abs(1 - (actual * expected).sum(1)).max()), tolerances.descriptors
    differences = np.abs(actual - expected) / max(float(np.ptp(expected)), 1)
    error = float(np.percentile(differences, VALUE_PERCENTILE)) if np.isfinite(differences).all() else np.nan
    return "error / range", error, tolerances.values


def _create_inputs(stream: Stream, bundle: Bundle, graph_name: str, profile: Profile) -> dict[str, np.ndarray]:
    config = bundle.config
    gray = cv2.resize(to_grey(samples.LEFT), SAMPLE_SIZE, interpolation=cv2.INTER_AREA)
    if graph_name == "detector":
        max_side = profile["frame"].max_shape[-1]
        return {"frame": config.pattern.intensity_lut.take(np.asarray(gray[None, None, :max_side, :max_side], np.intp))}
    corners = cv2.goodFeaturesToTrack(gray, PATCH_COUNT, 0.01, MIN_CORNER_DISTANCE_PX).reshape(-1, 2)
    if graph_name == "descriptor":
        return {"patches": _sample_patches(stream, gray, config.pattern, corners)}
    assert config.verifier_pattern is not None
    # Half of the pairs show one point, a pixel apart, and the others show different points.
    partners = corners + 1
    partners[::2] = partners[::2][::-1]
    return {
        "first": _sample_patches(stream, gray, config.verifier_pattern, corners),
        "second": _sample_patches(stream, gray, config.verifier_pattern, partners),
    }


def _sample_patches(stream: Stream, gray: np.ndarray, pattern: SamplingPattern, points: np.ndarray) -> np.ndarray:
    frame = stream.create_tensor(gray)
    rows = stream.create_tensor(pack_keypoints(points, scales=1, angles=0))
    keypoints = DeviceKeypoints(rows, stream.create_tensor(np.array([len(rows)], np.int32)))
    patches = allocate_tensor((len(points), len(pattern)))
    pyramid = Pyramid(stream, pattern, gray.shape)
    sampler = PatchSampler(stream, pattern)
    pyramid.build(frame)
    sampler.sample_patches(pyramid, keypoints, 0, patches)
    return stream.read_tensor(patches)
