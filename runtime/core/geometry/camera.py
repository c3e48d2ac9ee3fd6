"""Calibrated cameras."""

import math

import cv2
import numpy as np
from numpy.typing import ArrayLike

from runtime.core.geometry.transforms import to_homogeneous
from runtime.core.validation import validate_choice, validate_finite_array, validate_points
from runtime.errors import InputError

COEFFICIENT_COUNTS = {"pinhole": (4, 5, 8, 12, 14), "fisheye": (4,)}
MAX_VIEW_ANGLE_DEGREES = 85  # from the optical axis; the plane z = 1 cannot represent 90
MAX_UNDISTORTION_ERROR_PX = 0.5
# OpenCV 4's default of five iterations leaves pixels of error in the corners of a wide lens.
UNDISTORTION_CRITERIA = (cv2.TERM_CRITERIA_COUNT + cv2.TERM_CRITERIA_EPS, 50, 1e-8)


class Camera:
    """A camera's intrinsics and lens distortion. It is accepted wherever a 3x3 intrinsic matrix is.

    Args:
        K: The intrinsic matrix [[fx, skew, cx], [0, fy, cy], [0, 0, 1]], in the pixels of the caller's image.
        distortion: For "pinhole", OpenCV's (k1, k2, p1, p2[, k3, ...]). For "fisheye", the (k1, k2, k3, k4) of
            `cv2.fisheye`, which is also ROS's "equidistant". None is all zeros.
        model: "pinhole" or "fisheye".

    Raises:
        InputError: an argument has an invalid shape or value.
    """

    def __init__(self, K: ArrayLike, distortion: ArrayLike | None = None, model: str = "pinhole") -> None:
        validate_choice("model", model, tuple(COEFFICIENT_COUNTS))
        self.K = _validate_intrinsics("K", K)
        self.distortion = _validate_distortion("distortion", distortion, model)
        self.model = model

    @classmethod
    def from_intrinsics(
        cls, K: "Camera | ArrayLike", distortion: ArrayLike | None = None, suffix: str = ""
    ) -> "Camera":
        """Return `K` if it is a Camera, else a pinhole camera. Errors name the arguments with `suffix`, as in "K0"."""
        if not isinstance(K, Camera):
            intrinsics = _validate_intrinsics(f"K{suffix}", K)
            return cls(intrinsics, _validate_distortion(f"distortion{suffix}", distortion, "pinhole"))
        if distortion is not None:
            raise InputError(f"distortion{suffix} must be None when K{suffix} is a Camera, which has its own")
        return K

    def __repr__(self) -> str:
        return f"Camera({self.K.tolist()}, {self.distortion.tolist()}, model={self.model!r})"

    @property
    def focal_length(self) -> float:
        """The mean of fx and fy, in pixels."""
        return float(self.K[0, 0] + self.K[1, 1]) / 2

    def project_points(self, points3d: ArrayLike) -> np.ndarray:
        """Return the (N, 2) pixels of (N, 3) points in the camera's coordinates. A point with z <= 0 gives NaN."""
        points = validate_finite_array("points3d", points3d, float, allow_nan=True)
        if points.size and points.shape[1:] != (3,):
            raise InputError(f"points3d must have shape (N, 3), got {points.shape}")
        points = points.reshape(-1, 3)
        depths = np.where(points[:, 2:] > 0, points[:, 2:], np.nan)
        return to_homogeneous(self._distort(points[:, :2] / depths)) @ self.K[:2].T

    def undistort_points(self, points: ArrayLike) -> np.ndarray:
        """Return where the rays of (N, 2) pixels meet the plane z = 1.

        A pixel gives NaN if it is more than 85 degrees from the optical axis, or outside the lens model's domain.
        """
        pixels = validate_points("points", points)
        distorted = to_homogeneous(pixels) @ np.linalg.inv(self.K)[:2].T
        if not len(pixels) or self._is_distortion_free():
            return distorted
        arguments = (np.ascontiguousarray(distorted)[:, None], np.eye(3), self.distortion)
        if self.model == "fisheye":
            undistorted = cv2.fisheye.undistortPoints(*arguments, criteria=UNDISTORTION_CRITERIA)[:, 0]
        else:
            undistort = getattr(cv2, "undistortPointsIter", cv2.undistortPoints)  # its name in OpenCV 4, then in 5
            undistorted = undistort(*arguments, R=None, P=None, criteria=UNDISTORTION_CRITERIA)[:, 0]
        errors_px = np.linalg.norm(self._distort(undistorted) - distorted, axis=1) * self.focal_length
        is_in_view = np.linalg.norm(undistorted, axis=1) < math.tan(math.radians(MAX_VIEW_ANGLE_DEGREES))
        is_valid = is_in_view & (errors_px < MAX_UNDISTORTION_ERROR_PX)
        return np.where(is_valid[:, None], undistorted, np.nan)

    def _is_distortion_free(self) -> bool:
        return self.model == "pinhole" and not self.distortion.any()

    def _distort(self, points: np.ndarray) -> np.ndarray:
        if not len(points) or self._is_distortion_free():
            return points
        if self.model == "fisheye":
            return cv2.fisheye.distortPoints(np.ascontiguousarray(points)[:, None], np.eye(3), self.distortion)[:, 0]
        return cv2.projectPoints(to_homogeneous(points), np.zeros(3), np.zeros(3), np.eye(3), self.distortion)[0][:, 0]


def _validate_intrinsics(name: str, values: ArrayLike) -> np.ndarray:
    K = validate_finite_array(name, values, float)
    if K.shape != (3, 3) or min(K[0, 0], K[1, 1]) <= 0 or K[2].tolist() != [0, 0, 1]:
        raise InputError(f"{name} must be [[fx, 0, cx], [0, fy, cy], [0, 0, 1]] with fx, fy > 0, got {K.tolist()}")
    return K


def _validate_distortion(name: str, values: ArrayLike | None, model: str) -> np.ndarray:
    coefficients = np.zeros(4) if values is None else validate_finite_array(name, values, float).ravel()
    if len(coefficients) not in COEFFICIENT_COUNTS[model]:
        counts = ", ".join(map(str, COEFFICIENT_COUNTS[model]))
        raise InputError(f"{name} of a {model} camera must have {counts} coefficients, got {len(coefficients)}")
    return coefficients
