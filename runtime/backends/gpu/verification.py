"""The verifier network."""

from functools import lru_cache, partial

import numpy as np

from runtime.backends.gpu.cuda.launch import LaunchConfig, get_dtype
from runtime.backends.gpu.cuda.memory import DeviceTensor, allocate_tensor
from runtime.backends.gpu.cuda.stream import Stream
from runtime.backends.gpu.match_state import MatchBuffers
from runtime.backends.gpu.pyramid import Pyramid
from runtime.backends.gpu.runners.base import BATCH_SIZES, NetworkRunner
from runtime.backends.gpu.sampling import PatchSampler
from runtime.backends.gpu.selection import DeviceKeypoints
from runtime.core.config import SamplingPattern

BATCH_SIZE = BATCH_SIZES["verifier"]
MAX_CACHED_PYRAMIDS = 2  # per side


class PatchVerifier:
    """Scores pairs of patches of `pattern` with the network of `runner`, for up to `capacity` matches."""

    def __init__(self, stream: Stream, pattern: SamplingPattern, runner: NetworkRunner, capacity: int) -> None:
        self._stream = stream
        self._sampler = PatchSampler(stream, pattern)
        self._get_pyramids = [lru_cache(MAX_CACHED_PYRAMIDS)(partial(Pyramid, stream, pattern)) for _ in range(2)]
        self._patches = [stream.create_zeroed_tensor((BATCH_SIZE, len(pattern)), np.float32) for _ in range(2)]
        self._batch_probabilities = allocate_tensor(BATCH_SIZE)
        self._run_network = runner.bind(
            {"first": self._patches[0], "second": self._patches[1], "probabilities": self._batch_probabilities}
        )
        keypoint_count = allocate_tensor(1, np.int32)
        self._keypoints = [
            DeviceKeypoints(allocate_tensor(capacity, get_dtype("Keypoint")), keypoint_count) for _ in range(2)
        ]
        self._probabilities = allocate_tensor(capacity)

    def penalize_ratios(
        self, buffers: MatchBuffers, frames: tuple[DeviceTensor, DeviceTensor], putative_count: int, angle: float
    ) -> None:
        """Enqueue the verification of the trial's `putative_count` matches, with image 1 rotated by `angle` radians."""
        self._stream.launch(
            "gather_putative_keypoints",
            LaunchConfig.single_block(),
            inputs=buffers.inputs,
            trial=buffers.trial,
            angle=angle,
            keypoints0=self._keypoints[0].rows,
            keypoints1=self._keypoints[1].rows,
            keypoint_count=self._keypoints[0].row_count,
        )
        pyramids = [get_pyramid(frame.shape) for get_pyramid, frame in zip(self._get_pyramids, frames, strict=True)]
        for pyramid, frame in zip(pyramids, frames, strict=True):
            pyramid.build(frame)
        for start in range(0, putative_count, BATCH_SIZE):
            for pyramid, keypoints, patches in zip(pyramids, self._keypoints, self._patches, strict=True):
                self._sampler.sample_patches(pyramid, keypoints, start, patches)
            self._run_network()
            self._stream.copy(self._probabilities.slice_rows(start, BATCH_SIZE), self._batch_probabilities)
        self._stream.launch(
            "penalize_ratios",
            LaunchConfig.single_block(),
            inputs=buffers.inputs,
            config=buffers.config_struct,
            probabilities=self._probabilities,
            trial=buffers.trial,
        )

    def score_patches(self, patches0: np.ndarray, patches1: np.ndarray) -> np.ndarray:
        """Return the probability of each pair of (N, P) float32 patches. It synchronizes the stream."""
        probabilities = np.empty(len(patches0), np.float32)
        for start in range(0, len(probabilities), BATCH_SIZE):
            rows = slice(start, start + BATCH_SIZE)
            for tensor, patches in zip(self._patches, (patches0, patches1), strict=True):
                self._stream.upload(tensor, np.ascontiguousarray(patches[rows]))
            self._run_network()
            self._stream.download(probabilities[rows], self._batch_probabilities)
        self._stream.synchronize()
        return probabilities
