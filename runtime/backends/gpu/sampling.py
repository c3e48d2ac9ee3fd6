"""Patch sampling."""

import numpy as np

from runtime.backends.gpu.cuda.launch import LaunchConfig, get_dtype
from runtime.backends.gpu.cuda.memory import DeviceTensor
from runtime.backends.gpu.cuda.stream import Stream
from runtime.backends.gpu.pyramid import Pyramid
from runtime.backends.gpu.selection import DeviceKeypoints
from runtime.core.config import SamplingPattern


def pack_keypoints(points: np.ndarray, scales: np.ndarray | float, angles: np.ndarray | float) -> np.ndarray:
    """Return rows of the kernels' `Keypoint` for (N, 2) `points` in frame pixels."""
    rows = np.zeros(len(points), get_dtype("Keypoint"))
    rows["x"] = points[:, 0]
    rows["y"] = points[:, 1]
    rows["scale"] = scales
    rows["angle"] = angles
    return rows


class PatchSampler:
    """Samples one pattern around keypoints."""

    def __init__(self, stream: Stream, pattern: SamplingPattern) -> None:
        self._stream = stream
        self._pattern = pattern
        samples = np.empty(len(pattern), get_dtype("PatternSample"))
        samples["dx"], samples["dy"], samples["level_index"] = pattern.samples.T
        self._samples = stream.create_tensor(samples)

    def sample_patches(
        self, pyramid: Pyramid, keypoints: DeviceKeypoints, first_keypoint: int, patches: DeviceTensor
    ) -> None:
        """Enqueue the filling of the (N, P) `patches`, from `first_keypoint` on. Rows without a keypoint are zero."""
        pattern = self._pattern
        self._stream.launch(
            "sample_patches",
            LaunchConfig.warp_per_item(len(patches)),
            pyramid=pyramid.levels,
            width=pyramid.width,
            height=pyramid.height,
            samples=self._samples,
            sample_count=len(pattern),
            octave_count=pattern.octave_count,
            variance_epsilon=-1 if pattern.variance_epsilon is None else pattern.variance_epsilon,
            keypoints=keypoints.rows,
            keypoint_count=keypoints.row_count,
            first_keypoint=first_keypoint,
            row_count=len(patches),
            patches=patches,
        )
