"""Score maps: one class per kind of head."""

import math
from abc import ABC, abstractmethod

import numpy as np

from runtime.backends.gpu.cuda.launch import LaunchConfig, get_constant
from runtime.backends.gpu.cuda.memory import DeviceTensor, Shape, allocate_tensor
from runtime.backends.gpu.cuda.stream import Stream
from runtime.backends.gpu.pyramid import allocate_levels, compute_level_shapes
from runtime.core.config import CornerHead, Head, SoftmaxNmsHead, VotingHead
from runtime.errors import BackendError


class ScoreStage(ABC):
    """Computes the score maps of frames of one (height, width).

    Attributes:
        scores: The levels that are searched, each after the previous one.
        scales: The (H, W) keypoint scales, or None if the head predicts none.
        angles: The (H, W) keypoint angles, likewise.
        maps: The tensor that the detector network must write before `compute_scores`, or None if there is none.
    """

    scales: DeviceTensor | None = None
    angles: DeviceTensor | None = None
    maps: DeviceTensor | None = None

    def __init__(self, stream: Stream, shape: Shape, level_count: int = 1) -> None:
        self._stream = stream
        self.height, self.width = shape
        self.level_shapes = compute_level_shapes(shape, level_count)
        self.scores = allocate_levels(self.level_shapes)

    @abstractmethod
    def compute_scores(self, pyramid: DeviceTensor) -> None:
        """Enqueue the kernels of the head. Only the corner response reads the levels in `pyramid`."""


class CornerStage(ScoreStage):
    """The corner response of each level."""

    def compute_scores(self, pyramid: DeviceTensor) -> None:
        self._stream.launch(
            "compute_corner_response",
            LaunchConfig.thread_per_pyramid_pixel(self.level_shapes),
            pyramid=pyramid,
            width=self.width,
            height=self.height,
            scores=self.scores,
        )


class SoftmaxNmsStage(ScoreStage):
    """RF-Det's head."""

    def __init__(self, stream: Stream, head: SoftmaxNmsHead, shape: Shape) -> None:
        super().__init__(stream, shape)
        self._head = head
        self._layer_scales = stream.create_tensor(np.array(head.scales, np.float32))
        self.maps = allocate_tensor((1, 3 * len(head.scales) + 1, *shape))
        self.scales = allocate_tensor(shape)
        self.angles = allocate_tensor(shape)

    def compute_scores(self, pyramid: DeviceTensor) -> None:
        tile_size = get_constant("SOFTMAX_TILE_SIZE")
        grid = (math.ceil(self.width / tile_size), math.ceil(self.height / tile_size))
        self._stream.launch(
            "softmax_nms",
            LaunchConfig(grid, (tile_size, get_constant("BLOCK_HEIGHT"))),
            maps=self.maps,
            layer_count=len(self._head.scales),
            width=self.width,
            height=self.height,
            layer_scales=self._layer_scales,
            radius=self._head.window_size // 2,
            inverse_temperature=self._head.inverse_temperature,
            layer_inverse_temperature=self._head.layer_inverse_temperature,
            scores=self.scores,
            scales=self.scales,
            angles=self.angles,
        )


class VotingStage(ScoreStage):
    """VGG-Det's head."""

    def __init__(self, stream: Stream, head: VotingHead, shape: Shape) -> None:
        super().__init__(stream, shape)
        self._head = head
        self._window_shape = tuple(math.ceil(side / head.stride) for side in shape)
        self._votes = allocate_tensor(shape, np.uint32)
        self.maps = allocate_tensor((1, 3, *self._window_shape))

    def compute_scores(self, pyramid: DeviceTensor) -> None:
        self._stream.memset_zero(self._votes)
        self._stream.launch(
            "accumulate_votes",
            LaunchConfig.thread_per_pixel(self._window_shape),
            maps=self.maps,
            column_count=self._window_shape[1],
            row_count=self._window_shape[0],
            stride=self._head.stride,
            origin=self._head.origin,
            width=self.width,
            height=self.height,
            votes=self._votes,
        )
        self._stream.launch(
            "blur_votes",
            LaunchConfig.thread_per_pixel(self._votes.shape),
            votes=self._votes,
            width=self.width,
            height=self.height,
            scores=self.scores,
        )


def validate_head(head: Head, level_count: int) -> None:
    """Raise a `BackendError` if the kernels do not support `head` on `level_count` levels."""
    if level_count > 1 and not isinstance(head, CornerHead):
        raise BackendError(f"on a GPU, a detector network searches 1 pyramid level, got {level_count}")
    max_window_size = 2 * get_constant("MAX_SOFTMAX_RADIUS") + 1
    if isinstance(head, SoftmaxNmsHead) and head.window_size > max_window_size:
        raise BackendError(f"on a GPU, window_size must be at most {max_window_size}, got {head.window_size}")


def create_score_stage(stream: Stream, head: Head, shape: Shape, level_count: int) -> ScoreStage:
    """Return the stage of a `head` that `validate_head` accepts, for frames of this (height, width)."""
    if isinstance(head, SoftmaxNmsHead):
        return SoftmaxNmsStage(stream, head, shape)
    if isinstance(head, VotingHead):
        return VotingStage(stream, head, shape)
    return CornerStage(stream, shape, level_count)
