"""The steps of a match that are the same on every backend."""

import math

import numpy as np

from runtime.backends.base import Backend
from runtime.core.constants import POLAR_SECTOR_COUNT
from runtime.core.features import Features, validate_same_model
from runtime.core.geometry.overlay import KeypointLayout
from runtime.core.matches import Matches
from runtime.core.profiling import StageCallback
from runtime.core.request import MatchRequest


def match_features(
    backend: Backend, features0: Features, features1: Features, request: MatchRequest, record_stage: StageCallback
) -> Matches:
    """Match two feature sets, which may be empty. Raise a `ModelError` if they come from different models."""
    validate_same_model(features0, features1)
    if not len(features0) or not len(features1):
        return Matches.empty()
    if request.window is None and features0.is_single_image and not features1.is_single_image:
        # A map can contain one point several times. As candidates, those would fail each other's ratio test.
        return _swap_images(backend.match(features1, features0, request, record_stage))
    matches = backend.match(features0, features1, request, record_stage)
    if not features0.is_single_image or not features1.is_single_image:
        return matches
    layout = KeypointLayout(features0.keypoints, features1.keypoints, features0.image_size, features1.image_size)
    roll = (matches.roll + _estimate_pattern_rotation(features0, features1, matches.indices)) % 360
    return Matches(matches.points0, matches.points1, matches.indices, matches.scores, roll, layout)


def _estimate_pattern_rotation(features0: Features, features1: Features, indices: np.ndarray) -> float:
    """Return the circular mean of the change in the matched keypoints' angles, in degrees, to the nearest sector."""
    if not (np.count_nonzero(features0.angles) or np.count_nonzero(features1.angles)):
        return 0.0
    changes = features1.angles[indices[:, 1]].astype(np.float64) - features0.angles[indices[:, 0]]
    turns = np.angle(np.exp(1j * changes).sum()) / math.tau
    return round(turns * POLAR_SECTOR_COUNT) * 360 / POLAR_SECTOR_COUNT


def _swap_images(matches: Matches) -> Matches:
    order = np.argsort(matches.indices[:, 1])
    return Matches(
        points0=matches.points1[order],
        points1=matches.points0[order],
        indices=np.ascontiguousarray(matches.indices[order, ::-1]),
        scores=matches.scores[order],
        roll=-matches.roll % 360,
    )
