"""The input of a match, and the properties that follow from it."""

import math

from numpy import bool_, float32, int64, uint8

from runtime.backends.cpu.compiler import (
    Array,
    inline_kernel,
    struct,
)
from runtime.backends.cpu.kernels.matching_config import MatchingConfig
from runtime.backends.cpu.kernels.search.grid import SearchWindow


@struct
class FeatureSet:
    """One side of a match."""

    keypoints: Array(float32, "N", 2)  # in image pixels
    descriptors: Array(float32, "N", None)
    frame: Array(uint8, None, None)  # empty if there is none
    image_width: int64
    image_height: int64
    is_single_image: bool_


@struct
class MatchProblem:
    """Two feature sets, and the fields of `runtime.core.request.MatchRequest`."""

    config: MatchingConfig
    features0: FeatureSet
    features1: FeatureSet
    window_centers: Array(float32, "W", 2)  # one per keypoint of `features0`, or empty
    window_half_sizes: Array(float32, "W", 2)
    sector_count: int64  # the model's, or 1 for an upright match
    ratio: float32  # 0 for none
    verify: bool_  # false if the model has no verifier
    refine: bool_


@inline_kernel
def is_map(problem):
    return not (problem.features0.is_single_image and problem.features1.is_single_image)


@inline_kernel
def uses_consensus(problem):
    return not (problem.ratio > 0 or is_map(problem))


@inline_kernel
def has_frames(problem):
    return problem.features0.frame.size > 0 and problem.features1.frame.size > 0


@inline_kernel
def can_refine(problem):
    return problem.refine and problem.config.use_guided_matching and has_frames(problem)


@inline_kernel
def get_min_keypoint_count(problem):
    return min(len(problem.features0.keypoints), len(problem.features1.keypoints))


@inline_kernel
def get_threshold_scale(features, config):
    return float32(math.sqrt(max(features.image_width / config.reference_image_area * features.image_height, 1.0)))


@inline_kernel
def get_frame_scale(features):
    """Return the frame pixels per image pixel, along x and y."""
    height, width = features.frame.shape
    return float32(width / features.image_width), float32(height / features.image_height)


@inline_kernel
def copy_to_frame(point, frame_scale, target):
    for axis in range(2):
        target[axis] = point[axis] * frame_scale[axis] + (frame_scale[axis] - float32(1)) / float32(2)


@inline_kernel
def is_within(point, center, half_width, half_height):
    return abs(point[0] - center[0]) <= half_width and abs(point[1] - center[1]) <= half_height


@inline_kernel
def is_in_window(problem, row, point):
    half_size = problem.window_half_sizes[row]
    return is_within(point, problem.window_centers[row], half_size[0], half_size[1])


@inline_kernel
def is_static_match(problem, row, candidate):
    """Return whether keypoint `row` of image 0 is at the position of keypoint `candidate` of image 1."""
    radius = problem.config.static_radius_px * get_threshold_scale(problem.features1, problem.config)
    return is_within(problem.features1.keypoints[candidate], problem.features0.keypoints[row], radius, radius)


@inline_kernel
def get_window(problem, is_windowed):
    count = len(problem.window_centers) if is_windowed else 0
    return SearchWindow(problem.window_centers[:count], problem.window_half_sizes[:count], problem.features1.keypoints)


@inline_kernel
def get_shift(problem, sector):
    return sector * problem.features0.descriptors.shape[1] // problem.sector_count
