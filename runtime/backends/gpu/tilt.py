"""The descriptors of a frame's keypoints under tilted sampling patterns."""

from collections.abc import Iterator
from functools import lru_cache, partial

import numpy as np

from runtime.backends.gpu.cuda.launch import get_dtype
from runtime.backends.gpu.cuda.memory import DeviceTensor, allocate_tensor
from runtime.backends.gpu.cuda.stream import Stream
from runtime.backends.gpu.descriptor import DescriptorStage
from runtime.backends.gpu.pyramid import Pyramid
from runtime.backends.gpu.runners.base import NetworkRunner
from runtime.backends.gpu.sampling import PatchSampler, pack_keypoints
from runtime.backends.gpu.selection import DeviceKeypoints
from runtime.core.config import ModelConfig
from runtime.core.features import Features
from runtime.core.frame import rescale_points

MAX_CACHED_PYRAMIDS = 2
SCALE_STEPS_PER_UNIT = 16  # rounding restores the scales of the extraction, whose powers of two select the levels


class TiltedDescriber:
    """Describes up to `capacity` keypoints with each of `config.tilted_patterns`."""

    def __init__(self, stream: Stream, config: ModelConfig, runner: NetworkRunner, capacity: int) -> None:
        self._stream = stream
        self._max_scale = config.pattern.max_scale
        self._samplers = [PatchSampler(stream, pattern) for pattern in config.tilted_patterns]
        self._get_pyramid = lru_cache(MAX_CACHED_PYRAMIDS)(partial(Pyramid, stream, config.pattern))
        self._keypoints = DeviceKeypoints(
            allocate_tensor(capacity, get_dtype("Keypoint")), allocate_tensor(1, np.int32)
        )
        self._descriptors = allocate_tensor((capacity, config.descriptor_dim))
        self._stage = DescriptorStage(stream, runner, len(config.pattern), self._descriptors)

    def describe_keypoints(self, features: Features, frame: DeviceTensor) -> Iterator[DeviceTensor]:
        """Enqueue one pattern at a time, and yield the tensor of descriptors that it overwrites."""
        frame_size = frame.shape[::-1]
        frame_scale = np.float32(max(np.divide(frame_size, features.image_size)))
        scales = np.rint(features.sizes * frame_scale * SCALE_STEPS_PER_UNIT) / SCALE_STEPS_PER_UNIT
        points = rescale_points(features.keypoints, features.image_size, frame_size)
        rows = pack_keypoints(points, scales.clip(1, self._max_scale), features.angles)
        self._stream.upload(self._keypoints.rows, rows)
        self._stream.upload(self._keypoints.row_count, np.array(len(rows), np.int32))
        pyramid = self._get_pyramid(frame.shape)
        pyramid.build(frame)
        for sampler in self._samplers:
            self._stage.describe_keypoints(sampler, pyramid, self._keypoints)
            yield self._descriptors
