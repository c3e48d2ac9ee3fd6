"""The interface between the pipeline and the hardware that runs it."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import ArrayLike

from runtime.bundle import Bundle
from runtime.core.features import Features
from runtime.core.frame import Frame
from runtime.core.keypoints import DetectorMaps, KeypointLimits, Keypoints
from runtime.core.matches import Matches
from runtime.core.profiling import StageCallback
from runtime.core.request import MatchRequest


class Extraction(NamedTuple):
    """The features of one frame, in frame pixels."""

    keypoints: Keypoints
    descriptors: np.ndarray  # (N, D) float32 of unit length
    gray: ArrayLike | None  # the uint8 frame if `config.requires_frame`, else None. It may stay on the device


def create_features(
    bundle: Bundle, frame: Frame, extraction: Extraction, image_points: np.ndarray | None = None
) -> Features:
    """Return `extraction` in the pixels of the caller's image, at `image_points` if those are given."""
    keypoints = extraction.keypoints
    downscale_factor = frame.downscale_factor
    return Features(
        keypoints=frame.to_image_coordinates(keypoints.points) if image_points is None else image_points,
        scores=keypoints.scores,
        descriptors=extraction.descriptors,
        sizes=keypoints.scales if downscale_factor == 1 else keypoints.scales * np.float32(downscale_factor),
        angles=keypoints.angles,
        image_size=frame.size,
        model=bundle.name,
        weights=bundle.feature_id,
        frame=extraction.gray,
    )


class Backend(Protocol):
    """Runs the stages of the pipeline. `train.reference` is the reference for all of them.

    Every method is thread-safe, and returns arrays that the caller owns. The caller validates the arguments: no set of
    frames, keypoints or patches is empty, and each side of a frame to extract exceeds twice the selection's border.
    """

    name: str
    precision: str

    def extract(
        self, frames: Sequence[Frame], limits: Sequence[KeypointLimits], record_stage: StageCallback
    ) -> list[Extraction]:
        """Detect and describe the keypoints of each frame, by descending score.

        A point moves by its scale times the descriptor network's `offsets`, if it has them. One that would end on a
        masked pixel stays on the pixel of its local maximum.
        """

    def describe(
        self, frame: Frame, points: np.ndarray, scales: np.ndarray | None, angles: np.ndarray | None
    ) -> Extraction:
        """Describe the (N, 2) `points` without moving them.

        `scales` and `angles` are (N,) float32. Where one is None, it is the detector's value at the nearest pixel of
        pyramid level 0, as the score is.
        """

    def compute_maps(self, frame: Frame) -> DetectorMaps:
        """Return the detector's maps at pyramid level 0."""

    def match(
        self, features0: Features, features1: Features, request: MatchRequest, record_stage: StageCallback
    ) -> Matches:
        """Match two feature sets with one identifier, which may differ from the bundle's."""

    def score_patches(self, patches0: np.ndarray, patches1: np.ndarray) -> np.ndarray:
        """Return the verifier's probability that each pair of (N, P) float32 patches shows one point."""
