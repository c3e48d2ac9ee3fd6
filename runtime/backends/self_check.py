"""A check of a backend on a pair with known motion, which "auto" requires before it selects a GPU."""

import numpy as np

from runtime import samples
from runtime.backends.base import Backend, create_features
from runtime.bundle import Bundle
from runtime.core.frame import Frame
from runtime.core.keypoints import KeypointLimits
from runtime.core.profiling import ignore_stage
from runtime.core.request import MatchRequest
from runtime.errors import BackendError
from runtime.images import to_grey

CROP_SIZE_PX = 128
CROP_ORIGIN_PX = 200  # the x and y of the second crop in the sample photo
SHIFT_PX = 16  # along x; a multiple of every stride, so any model gives equal features in both crops
MAX_KEYPOINTS = 64
MAX_ERROR_PX = 1.0
MIN_CORRECT_COUNT = 16
MIN_PRECISION = 0.8


def check_backend(backend: Backend, bundle: Bundle) -> None:
    """Match two shifted crops of a sample photo on `backend`, and raise a `BackendError` if the result is wrong."""
    photo = to_grey(samples.LEFT)[CROP_ORIGIN_PX : CROP_ORIGIN_PX + CROP_SIZE_PX, CROP_ORIGIN_PX:]
    size = (CROP_SIZE_PX, CROP_SIZE_PX)
    frames = [Frame(photo[:, x : x + CROP_SIZE_PX], "gray", None, None, size) for x in (SHIFT_PX, 0)]
    extractions = backend.extract(frames, [KeypointLimits(MAX_KEYPOINTS)] * 2, ignore_stage)
    features0, features1 = (
        create_features(bundle, frame, extraction) for frame, extraction in zip(frames, extractions, strict=True)
    )
    if not len(features0) or not len(features1):
        raise BackendError("its self-check found no keypoint in a sample photo")
    matches = backend.match(features0, features1, MatchRequest(verify=False), ignore_stage)
    errors = np.linalg.norm(matches.points1 - matches.points0 - (SHIFT_PX, 0), axis=1)
    correct_count = int(np.count_nonzero(errors < MAX_ERROR_PX))
    if correct_count < max(MIN_CORRECT_COUNT, MIN_PRECISION * len(matches)):
        raise BackendError(f"its self-check gave {correct_count} correct matches of {len(matches)} on a shifted photo")
