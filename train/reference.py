"""The whole pipeline in PyTorch. It defines the result of every backend, and the parity check compares them with it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from runtime.core.config import ModelConfig, SamplingPattern
from runtime.core.features import Features
from runtime.core.matches import Matches
from runtime.core.request import MatchRequest
from train.models import Model
from train.ops.chunking import map_chunks
from train.ops.heads import ScoreMaps, apply_head, compute_corner_response
from train.ops.noise import compute_signal_mask
from train.ops.patches import build_pyramid, sample_patches
from train.ops.selection import apply_offsets, select_keypoints
from train.reference_matching import PairMatcher

SAMPLES_PER_CHUNK = 150_000  # bounds the memory of the networks' activations


class Extracted(NamedTuple):
    """The features of one frame. `points` and `scales` are in the frame's pixels."""

    points: Tensor
    scores: Tensor
    descriptors: Tensor
    scales: Tensor
    angles: Tensor


@dataclass(frozen=True)
class Reference:
    """A model's configuration and networks, as a pipeline."""

    config: ModelConfig
    detector: Callable[[Tensor], Tensor] | None
    descriptor: Callable[[Tensor], tuple[Tensor, ...]]
    verifier: Callable[[Tensor, Tensor], Tensor] | None
    device: torch.device | str = "cpu"  # of the networks

    @classmethod
    def from_model(cls, model: Model) -> "Reference":
        """Return the pipeline of `model`, which should be in evaluation mode."""
        return cls(model.config, model.detector, model.descriptor, model.verifier, next(model.parameters()).device)

    def detect(self, levels: list[Tensor]) -> list[ScoreMaps]:
        """Return the score maps of those pyramid `levels` that the model searches."""
        searched = levels[: len(self.config.selection.level_weights)]
        if self.detector is None:
            return [ScoreMaps(compute_corner_response(level)) for level in searched]
        return [apply_head(self.config.head, self.detector(level[None, None]), level.shape) for level in searched]

    def extract(self, frame: Tensor, max_keypoints: int, mask: Tensor | None = None, cell_size: int = 0) -> Extracted:
        """Detect and describe keypoints.

        Args:
            frame: The (H, W) uint8 gray image.
            max_keypoints: The maximum number of keypoints.
            mask: (H, W) bool, true where keypoints are allowed.
            cell_size: The side in pixels of the grid over which keypoints are spread; 0 for none.

        Returns:
            The features, by descending score.
        """
        levels = build_pyramid(frame, self.config.pattern)
        is_allowed = compute_signal_mask(levels) if mask is None else compute_signal_mask(levels) & mask
        detections = select_keypoints(self.detect(levels), self.config.selection, max_keypoints, is_allowed, cell_size)
        points = detections.points
        if not len(points):
            descriptors = points.new_zeros(0, self.config.descriptor_dim)
        else:
            descriptors, *offsets = self.describe(
                levels, self.config.pattern, points, detections.scales, detections.angles
            )
            points = apply_offsets(detections, offsets[0] if offsets else None, mask)
        return Extracted(points, detections.scores, descriptors, detections.scales, detections.angles)

    def describe(
        self, levels: list[Tensor], pattern: SamplingPattern, points: Tensor, scales: Tensor, angles: Tensor
    ) -> list[Tensor]:
        """Return the descriptor network's outputs for the patches that `pattern` samples from the pyramid `levels`."""
        patches = sample_patches(levels, pattern, points, scales, angles)
        return map_chunks(self.descriptor, _get_chunk_size(pattern), patches)

    def verify(self, patches0: Tensor, patches1: Tensor) -> Tensor:
        """Return the verifier network's probability that each of `patches0` matches the same row of `patches1`."""
        assert self.verifier is not None and self.config.verifier_pattern is not None
        chunk_size = _get_chunk_size(self.config.verifier_pattern)
        return torch.cat(list(map(self.verifier, patches0.split(chunk_size), patches1.split(chunk_size))))

    @torch.no_grad()
    def match(self, features0: Features, features1: Features, request: MatchRequest | None = None) -> Matches:
        """Match two feature sets as `Backend.match` does. `request` defaults to `MatchRequest()`."""
        if not len(features0) or not len(features1):
            return Matches.empty()
        return PairMatcher(self, features0, features1, request or MatchRequest()).match()


def _get_chunk_size(pattern: SamplingPattern) -> int:
    return max(SAMPLES_PER_CHUNK // len(pattern), 32)
