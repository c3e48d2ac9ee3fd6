"""The steps of an extraction that are the same on every backend: keypoint limits, and the way back to image pixels."""

import math
from collections.abc import Sequence

import numpy as np

from runtime.backends.base import Backend, Extraction, create_features
from runtime.bundle import Bundle
from runtime.core.features import Features
from runtime.core.frame import Frame
from runtime.core.keypoints import KeypointLimits, Keypoints
from runtime.core.options import MatcherOptions
from runtime.core.profiling import StageCallback
from runtime.images.conversion import convert_frame

KEYPOINTS_PER_CELL = 4  # when they are spread


def extract_frames(
    backend: Backend, bundle: Bundle, frames: Sequence[Frame], options: MatcherOptions, record_stage: StageCallback
) -> list[Features]:
    """Return the features of each of `frames`. One that is too small to contain a keypoint gives empty features."""
    min_side = 2 * bundle.config.selection.border + 1
    valid_frames = [frame for frame in frames if min(frame.shape) >= min_side]
    limits = [_compute_keypoint_limits(frame, options) for frame in valid_frames]
    extractions = iter(backend.extract(valid_frames, limits, record_stage) if valid_frames else ())
    return [
        create_features(bundle, frame, next(extractions))
        if min(frame.shape) >= min_side
        else _create_empty_features(bundle, frame)
        for frame in frames
    ]


def describe_points(
    backend: Backend,
    bundle: Bundle,
    frame: Frame,
    points: np.ndarray,
    sizes: np.ndarray | None,
    angles: np.ndarray | None,
) -> Features:
    """Return the features of `frame` at (N, 2) image `points`. `sizes` are clipped to the range of the model."""
    if not len(points):
        return _create_empty_features(bundle, frame)
    scales = None
    if sizes is not None:
        scales = np.clip(sizes / np.float32(frame.downscale_factor), 1, bundle.config.pattern.max_scale)
    extraction = backend.describe(frame, frame.to_frame_coordinates(points), scales, angles)
    return create_features(bundle, frame, extraction, points)


def _compute_keypoint_limits(frame: Frame, options: MatcherOptions) -> KeypointLimits:
    if not options.spread:
        return KeypointLimits(options.max_keypoints)
    cell_area = math.prod(frame.shape) * KEYPOINTS_PER_CELL / options.max_keypoints
    return KeypointLimits(options.max_keypoints, cell_size=round(math.sqrt(cell_area)))


def _create_empty_features(bundle: Bundle, frame: Frame) -> Features:
    gray, _ = convert_frame(frame)  # raises for non-finite pixels, as a backend does
    extraction = Extraction(
        Keypoints.upright(np.empty((0, 2), np.float32)),
        descriptors=np.empty((0, bundle.config.descriptor_dim), np.float32),
        gray=gray.copy() if bundle.config.requires_frame else None,
    )
    return create_features(bundle, frame, extraction)
