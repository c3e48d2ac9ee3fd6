"""rfmatch: the same points in two images, in milliseconds."""

from runtime.core.features import Features
from runtime.core.geometry import AbsolutePose, Camera, Fit, Pose, estimate_absolute_pose
from runtime.core.keypoints import DetectorMaps
from runtime.core.matches import Matches
from runtime.errors import BackendError, Error, InputError, ModelError
from runtime.keyframe_index import KeyframeIndex, QueryResult
from runtime.matcher import Matcher
from runtime.tracker import Tracker, Tracks

__version__ = "0.2.0"
__all__ = [
    "AbsolutePose",
    "BackendError",
    "Camera",
    "DetectorMaps",
    "Error",
    "Features",
    "Fit",
    "InputError",
    "KeyframeIndex",
    "Matcher",
    "Matches",
    "ModelError",
    "Pose",
    "QueryResult",
    "Tracker",
    "Tracks",
    "estimate_absolute_pose",
]
