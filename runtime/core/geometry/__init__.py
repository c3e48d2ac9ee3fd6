"""Cameras, and geometric models estimated from matches with OpenCV's solvers."""

from runtime.core.geometry.absolute_pose import estimate_absolute_pose
from runtime.core.geometry.camera import Camera
from runtime.core.geometry.results import AbsolutePose, Fit, Pose
from runtime.core.geometry.transforms import get_resize_matrix, warp_points

__all__ = ["AbsolutePose", "Camera", "Fit", "Pose", "estimate_absolute_pose", "get_resize_matrix", "warp_points"]
