"""The result of `Matcher.extract`, and its .npz file format."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from runtime.core.atomic import PathLike, atomic_write
from runtime.errors import InputError, ModelError

if TYPE_CHECKING:
    import cv2

FORMAT_VERSION = 1
PER_KEYPOINT_FIELDS = ("keypoints", "scores", "descriptors", "sizes", "angles")
CV_KEYPOINT_DIAMETER_PX = 31  # the `cv2.KeyPoint.size` of a keypoint of size 1, as in ORB


class _LazyFrame:
    """The `Features.frame` field. It stores any array-like, so a frame on the GPU is downloaded only when read."""

    def __set__(self, features: "Features", frame: ArrayLike | None) -> None:
        vars(features)["frame_source"] = frame

    def __get__(self, features: "Features | None", owner: type) -> np.ndarray | None:
        if features is None or features.frame_source is None:
            return None
        return np.asarray(features.frame_source)


@dataclass(frozen=True, eq=False, repr=False)
class Features:
    """The keypoints of one image, by descending score, with their descriptors. Per-keypoint arrays are float32.

    Raises:
        InputError: the arrays have inconsistent shapes, or `frame` is not a uint8 gray image.
    """

    keypoints: np.ndarray  # (N, 2) as (x, y); the center of the top-left pixel is (0, 0)
    scores: np.ndarray  # (N,)
    descriptors: np.ndarray  # (N, D) of unit length
    sizes: np.ndarray  # (N,) image pixels per pixel of the model's sampling pattern
    angles: np.ndarray  # (N,) the rotation of the pattern, in radians from x towards y
    image_size: tuple[int, int]  # width, height
    model: str  # the name of the model that extracted them
    weights: str  # its `Bundle.feature_id`
    frame: _LazyFrame = _LazyFrame()  # the downscaled uint8 gray image, or None
    is_single_image: bool = True  # False if the keypoints come from several images, as a map's points do

    def __post_init__(self) -> None:
        arrays = [np.ascontiguousarray(getattr(self, name), np.float32) for name in PER_KEYPOINT_FIELDS]
        shapes = [array.shape for array in arrays]
        count = shapes[0][0]
        if shapes != [(count, 2), (count,), (count, shapes[2][-1]), (count,), (count,)]:
            names = ", ".join(PER_KEYPOINT_FIELDS)
            raise InputError(f"{names} must have shapes (N, 2), (N,), (N, D), (N,) and (N,), got {shapes}")
        frame = self.frame_source
        if isinstance(frame, np.ndarray) and (frame.dtype != np.uint8 or frame.ndim != 2 or not frame.size):
            raise InputError(f"frame must be a nonempty (H, W) uint8 array, got {frame.shape} {frame.dtype}")
        vars(self).update(zip(PER_KEYPOINT_FIELDS, arrays, strict=True))

    @property
    def frame_source(self) -> Any:
        """`frame` as the backend stored it: None, an array, or an array-like that is still on the GPU."""
        return vars(self)["frame_source"]

    def __len__(self) -> int:
        return len(self.keypoints)

    def __repr__(self) -> str:
        width, height = self.image_size
        return f"Features({len(self)} keypoints in {width}x{height}, model={self.model!r})"

    def take(self, which: ArrayLike | slice) -> "Features":
        """Return the keypoints that `which` selects: indices, a boolean mask or a slice."""
        arrays: dict[str, Any] = {name: getattr(self, name)[which] for name in PER_KEYPOINT_FIELDS}
        return replace(self, frame=self.frame_source, **arrays)

    @classmethod
    def concatenate(cls, feature_sets: Iterable["Features"]) -> "Features":
        """Join `feature_sets` in order, as the points of a map that were observed in several images.

        The result has no `frame`, and its keypoints share no image: matching it uses no geometric consensus.

        Raises:
            InputError: `feature_sets` is empty, or contains another type.
            ModelError: they were extracted by different models.
        """
        feature_sets = list(feature_sets)
        if not feature_sets or not all(isinstance(features, cls) for features in feature_sets):
            type_names = sorted({type(features).__name__ for features in feature_sets})
            raise InputError(f"Features.concatenate requires one or more Features, got {type_names}")
        if len(feature_sets) == 1:
            return feature_sets[0]
        for features in feature_sets[1:]:
            validate_same_model(feature_sets[0], features)
        arrays: dict[str, Any] = {
            name: np.concatenate([getattr(features, name) for features in feature_sets]) for name in PER_KEYPOINT_FIELDS
        }
        return replace(feature_sets[0], frame=None, is_single_image=False, **arrays)

    def to_cv_keypoints(self) -> "tuple[cv2.KeyPoint, ...]":
        """Return the keypoints as `cv2.KeyPoint`: `size` is 31 x `sizes`, and `angle` is in degrees."""
        import cv2

        diameters = self.sizes * CV_KEYPOINT_DIAMETER_PX
        angles_degrees = np.degrees(self.angles) % 360
        octaves = np.log2(self.sizes.clip(min=1)).astype(int)
        columns = (*self.keypoints.T, diameters, angles_degrees, self.scores, octaves)
        return tuple(map(cv2.KeyPoint, *(column.tolist() for column in columns)))

    def save(self, path: PathLike, include_frame: bool = False) -> None:
        """Write a NumPy .npz archive to exactly `path`, atomically and at full precision.

        Args:
            path: The output file.
            include_frame: Also store `frame`, so that matches of the loaded features are refined. The file then
                contains the whole image, masked regions included.

        Raises:
            InputError: `path` cannot be written.
        """
        stored: dict[str, Any] = {
            "format": FORMAT_VERSION,
            "keypoints": self.keypoints,
            "scores": self.scores,
            "descriptors": self.descriptors,
            "sizes": self.sizes,
            "angles": self.angles,
            "image_size": self.image_size,
            "model": self.model,
            "weights": self.weights,
        }
        if include_frame and self.frame_source is not None:
            stored["frame"] = self.frame
        if not self.is_single_image:
            stored["is_single_image"] = False
        with atomic_write(path) as temporary_path, temporary_path.open("wb") as file:
            np.savez(file, **stored)

    @classmethod
    def load(cls, path: PathLike) -> "Features":
        """Read a file written by `save`. Nothing is unpickled.

        Raises:
            InputError: `path` is unreadable, is corrupt, or has a later format.
        """
        import zipfile
        import zlib

        try:
            with open(path, "rb") as file:
                stored = dict(np.lib.npyio.NpzFile(file))
            version = int(stored["format"])
            if version == FORMAT_VERSION:
                width, height = stored["image_size"].tolist()
                return cls(
                    keypoints=stored["keypoints"],
                    scores=stored["scores"],
                    descriptors=stored["descriptors"],
                    sizes=stored["sizes"],
                    angles=stored["angles"],
                    image_size=(width, height),
                    model=str(stored["model"]),
                    weights=str(stored["weights"]),
                    frame=stored.get("frame"),
                    is_single_image=bool(stored.get("is_single_image", True)),
                )
        except OSError as error:
            raise InputError(f"cannot read {path}: {error.strerror}") from error
        except (zipfile.BadZipFile, zlib.error, KeyError, TypeError, ValueError, EOFError) as error:
            raise InputError(f"{path} is corrupt or not a feature file: {error!r}") from error
        raise InputError(f"{path}: 'format' is {version}, expected {FORMAT_VERSION}; upgrade rfmatch")


def validate_same_model(features0: Features, features1: Features) -> None:
    """Raise a `ModelError` that names both models unless the two feature sets have the same identifier."""
    if features0.weights != features1.weights:
        raise ModelError(
            f"features of the model {features0.model} ({features0.weights}) cannot be compared with features of "
            f"the model {features1.model} ({features1.weights}); extract both with one model"
        )
    dimension0 = features0.descriptors.shape[1]
    dimension1 = features1.descriptors.shape[1]
    if dimension0 != dimension1:
        raise InputError(f"descriptors must have the same number of dimensions, got {dimension0} and {dimension1}")
