"""Drop-in replacements for `cv2.ORB_create()` and `cv2.BFMatcher()`."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import cv2
import numpy as np

from runtime.core.atomic import PathLike
from runtime.core.features import CV_KEYPOINT_DIAMETER_PX, Features
from runtime.core.geometry.transforms import is_inside_image
from runtime.core.matches import Matches
from runtime.core.orientation import normalize_orientation
from runtime.errors import InputError
from runtime.images import Image
from runtime.matcher import Matcher
from runtime.pipeline.preprocessing import preprocess_image

KeyPoints = tuple[cv2.KeyPoint, ...]


class Detector:
    """A replacement for `cv2.ORB_create()`. Its descriptors are float32, and are compared by L2 distance.

    Args:
        model: As in `Matcher`, or ORB's first argument: the maximum number of keypoints.
        *arguments: `Matcher`'s other positional arguments.
        nfeatures: ORB's name for `max_keypoints`.
        canonical: Rotate each descriptor by its own orientation, so that any matcher handles rotated images.
            `DescriptorMatcher` finds more matches without it.
        **options: `Matcher`'s keyword arguments.

    Raises:
        InputError: the number of keypoints is given twice, or an argument is invalid.
    """

    def __init__(
        self,
        model: PathLike | int = "fast",
        *arguments: Any,
        nfeatures: int | None = None,
        canonical: bool = False,
        **options: Any,
    ) -> None:
        counts = [count for count in (nfeatures, options.pop("max_keypoints", None)) if count is not None]
        if isinstance(model, int | np.integer):
            counts.append(model)
            model = "fast"
        if len(counts) > 1:
            raise InputError(f"the number of keypoints is given more than once: {counts}")
        if counts:
            options["max_keypoints"] = counts[0]
        self.matcher = Matcher(model, *arguments, **options)
        self._normalizes_orientation = canonical and len(self.matcher.bundle.orientation_weights) > 0

    def detectAndCompute(self, image: Image, mask: Image | None = None) -> tuple[KeyPoints, np.ndarray | None]:
        """Return the keypoints and their descriptors. As in OpenCV, those are None if there is no keypoint."""
        features = self._orient_features(self.matcher.extract(image, mask))
        return features.to_cv_keypoints(), features.descriptors if len(features) else None

    def detect(self, image: Image, mask: Image | None = None) -> KeyPoints:
        """Return the keypoints of `image`, where `mask` is nonzero."""
        return self.detectAndCompute(image, mask)[0]

    def compute(self, image: Image, keypoints: Sequence[cv2.KeyPoint]) -> tuple[KeyPoints, np.ndarray | None]:
        """Describe `keypoints` at their sizes. As in OpenCV, those outside `image` are removed from the result."""
        points = np.array([keypoint.pt for keypoint in keypoints], np.float32).reshape(-1, 2)
        is_inside = is_inside_image(points, preprocess_image(image, None, self.matcher.options).size)
        keypoints = tuple(keypoint for keypoint, is_kept in zip(keypoints, is_inside, strict=True) if is_kept)
        sizes = [keypoint.size / CV_KEYPOINT_DIAMETER_PX for keypoint in keypoints]
        # A polar descriptor is sampled upright, whatever the keypoint's angle. OpenCV's -1 means no angle.
        angles_degrees = np.array([keypoint.angle for keypoint in keypoints])
        uses_angles = self.matcher.bundle.config.sector_count == 1 and (angles_degrees >= 0).all()
        angles = np.radians(angles_degrees) if uses_angles else None
        features = self._orient_features(self.matcher.describe(image, points[is_inside], sizes, angles))
        return keypoints, features.descriptors if len(features) else None

    def _orient_features(self, features: Features) -> Features:
        if not self._normalizes_orientation or not len(features):
            return features
        descriptors, angles = normalize_orientation(features.descriptors, self.matcher.bundle.orientation_weights)
        return replace(features, descriptors=descriptors, angles=angles, frame=None)


class DescriptorMatcher:
    """A replacement for `cv2.BFMatcher()` that matches a `Detector`'s descriptors at any rotation.

    It receives no keypoints and no pixels, so it filters by a ratio test, and never runs a verifier.

    Args:
        *arguments: `Matcher`'s positional arguments.
        ratio: The threshold of the ratio test.
        **options: `Matcher`'s keyword arguments.
    """

    def __init__(self, *arguments: Any, ratio: float = 0.9, **options: Any) -> None:
        if ratio is None:
            raise InputError("DescriptorMatcher requires a ratio, because the consensus needs keypoints; got None")
        self.matcher = Matcher(*arguments, ratio=ratio, **options)
        self._ratio = ratio

    def match(
        self, queryDescriptors: np.ndarray | None, trainDescriptors: np.ndarray | None, mask: np.ndarray | None = None
    ) -> tuple[cv2.DMatch, ...]:
        """Return one-to-one nearest neighbors. A pair may match only where the (N, M) uint8 `mask` is nonzero."""
        if mask is None:
            return self._match(queryDescriptors, trainDescriptors).to_cv_matches()
        best_by_train_index: dict[int, cv2.DMatch] = {}
        rows = [row for row in self.knnMatch(queryDescriptors, trainDescriptors, 2, mask) if row]
        for best, *others in sorted(rows, key=lambda row: row[0].distance):
            if all(best.distance < self._ratio * other.distance for other in others):
                best_by_train_index.setdefault(best.trainIdx, best)
        return tuple(sorted(best_by_train_index.values(), key=lambda match: match.queryIdx))

    def knnMatch(
        self,
        queryDescriptors: np.ndarray | None,
        trainDescriptors: np.ndarray | None,
        k: int,
        mask: np.ndarray | None = None,
        compactResult: bool = False,
    ) -> Sequence[Sequence[cv2.DMatch]]:
        """Return the `k` nearest neighbors of each query, as in OpenCV, at the rotation that `match` finds."""
        if queryDescriptors is None or trainDescriptors is None:
            return ()
        roll = self._match(queryDescriptors, trainDescriptors).roll
        shape = (len(queryDescriptors), len(trainDescriptors))
        if mask is not None and np.shape(mask) != shape:
            raise InputError(f"mask must have shape {shape}, one row per query, got {np.shape(mask)}")
        queries = np.asarray(queryDescriptors, np.float32)
        queries = np.roll(queries, round(roll / 360 * queries.shape[1]), axis=1)
        candidates = np.asarray(trainDescriptors, np.float32)
        mask = None if mask is None else (np.asarray(mask) != 0).view(np.uint8)
        return cv2.BFMatcher(cv2.NORM_L2).knnMatch(queries, candidates, k, mask, compactResult)

    def _match(self, descriptors0: np.ndarray | None, descriptors1: np.ndarray | None) -> Matches:
        if descriptors0 is None or descriptors1 is None:
            return Matches.empty()
        return self.matcher.match(self._wrap_descriptors(descriptors0), self._wrap_descriptors(descriptors1))

    def _wrap_descriptors(self, descriptors: np.ndarray) -> Features:
        descriptors = np.asarray(descriptors)
        bundle = self.matcher.bundle
        dimension = bundle.config.descriptor_dim
        if descriptors.dtype.kind != "f" or descriptors.shape[1:] != (dimension,):
            raise InputError(
                f"descriptors must be a Detector's (N, {dimension}) floats, got {descriptors.shape} {descriptors.dtype}"
            )
        zeros = np.zeros(len(descriptors), np.float32)
        return Features(
            keypoints=np.zeros((len(descriptors), 2), np.float32),
            scores=zeros,
            descriptors=descriptors,
            sizes=zeros + 1,
            angles=zeros,
            image_size=(1, 1),
            model=bundle.name,
            weights=bundle.feature_id,
        )
