"""Monocular odometry with relocalization, and a plot of the trajectory.

    python examples/odometry.py FRAMES INTRINSICS.txt path.png [--ground-truth POSES.txt] [--replay]

Tracks are triangulated into landmarks, from which each frame gets its pose. When the tracks are lost, a keyframe index
finds the landmarks again. There is no bundle adjustment or loop closure, so the trajectory drifts. One camera cannot
measure scale: the unit of length is the distance between the two frames that start the map.
"""

import argparse
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from matplotlib.figure import Figure

import runtime
from runtime.cli.common import handle_cli_errors
from runtime.core.atomic import atomic_write
from runtime.core.outputs import validate_outputs
from runtime.core.text import parse_floats, read_table
from runtime.evaluation.datasets import read_matrix
from runtime.video import Frames

MIN_PARALLAX_DEGREES = 1.5  # between two rays of a landmark
MAX_REPROJECTION_ERROR_PX = 3.0
MIN_MAP_SIZE = 100  # landmarks that start the map
MIN_MAP_FRACTION = 0.4  # the same, of the tracks that its two frames share
MIN_INLIER_COUNT = 20  # of a pose
KEYFRAME_OVERLAP = 0.7  # a frame with a smaller fraction of the last keyframe's tracks becomes a keyframe
BLACKOUT_PERIOD = 30  # frames of the replay
BLACKOUT_LENGTH = 10  # black frames at the start of each period


class CameraPose(NamedTuple):
    """x_camera = rotation @ (x_world - center)."""

    rotation: np.ndarray
    center: np.ndarray


class Landmarks:
    """One 3D point per track id: the point nearest to all of the track's rays, by linear least squares."""

    def __init__(self, camera: runtime.Camera) -> None:
        self.camera = camera
        self.points = np.empty((0, 3))  # NaN until the rays have enough parallax
        self._first_directions = np.empty((0, 3))
        self._normal_equations = np.empty((0, 3, 4))

    def reserve(self, ids: np.ndarray) -> None:
        """Make room for `ids`."""
        if ids.max(initial=-1) >= len(self.points):
            count = 2 * ids.max() + 1 - len(self.points)
            self.points = np.concatenate([self.points, np.full((count, 3), np.nan)])
            self._first_directions = np.concatenate([self._first_directions, np.full((count, 3), np.nan)])
            self._normal_equations = np.concatenate([self._normal_equations, np.zeros((count, 3, 4))])

    def copy_landmarks(self, source_ids: np.ndarray, target_ids: np.ndarray) -> None:
        """Let the tracks `target_ids` continue the landmarks of `source_ids`."""
        for array in self.points, self._first_directions, self._normal_equations:
            array[target_ids] = array[source_ids]

    def add_rays(self, tracks: runtime.Tracks, pose: CameraPose) -> None:
        """Add the ray of each track from `pose`, and triangulate again."""
        ids = tracks.ids
        directions = np.c_[self.camera.undistort_points(tracks.points), np.ones(len(ids))] @ pose.rotation
        directions /= np.linalg.norm(directions, axis=1, keepdims=True)
        is_new = np.isnan(self._first_directions[ids, 0])
        self._first_directions[ids[is_new]] = directions[is_new]
        projectors = np.eye(3) - directions[:, :, None] * directions[:, None, :]
        self._normal_equations[ids] += projectors @ np.c_[np.eye(3), pose.center]

        cosines = (directions * self._first_directions[ids]).sum(1)
        has_parallax = cosines < np.cos(np.radians(MIN_PARALLAX_DEGREES))
        equations = self._normal_equations[ids[has_parallax]]
        points = np.linalg.solve(equations[:, :, :3], equations[:, :, 3:])[:, :, 0]
        projected = self.camera.project_points((points - pose.center) @ pose.rotation.T)
        is_consistent = np.linalg.norm(projected - tracks.points[has_parallax], axis=1) < MAX_REPROJECTION_ERROR_PX
        self.points[ids[has_parallax]] = np.where(is_consistent[:, None], points, np.nan)

    def estimate_pose(self, pixels: np.ndarray, ids: np.ndarray) -> tuple[CameraPose, np.ndarray] | None:
        """Return the pose from which the landmarks `ids` are seen at `pixels` and the inliers' rows, or None."""
        rows = np.flatnonzero(np.isfinite(self.points[ids, 0]))
        if len(rows) < MIN_INLIER_COUNT:
            return None
        fit = runtime.estimate_absolute_pose(
            pixels[rows], self.points[ids[rows]], self.camera, MAX_REPROJECTION_ERROR_PX
        )
        if fit is None or fit.inliers.sum() < MIN_INLIER_COUNT:
            return None
        return CameraPose(fit.rotation, -fit.translation @ fit.rotation), rows[fit.inliers]


class Odometry:
    """Estimates the pose of each frame of one camera.

    Attributes:
        poses: By frame number, for the frames that have one.
        relocalized_frames: The numbers of the frames that got their pose from a keyframe.
    """

    def __init__(self, camera: runtime.Camera) -> None:
        self.poses: dict[int, CameraPose] = {}
        self.relocalized_frames: list[int] = []
        self._tracker = runtime.Tracker()
        self._index = runtime.KeyframeIndex(self._tracker.matcher)
        self._landmarks = Landmarks(camera)
        self._keyframe_ids: list[np.ndarray] = []  # the track ids of each keyframe, by its key
        self._reference: tuple[int, runtime.Tracks] | None = None  # the first of the two frames that start the map

    def add_frame(self, number: int, image: np.ndarray) -> None:
        """Process the frame `number`."""
        tracks = self._tracker.update(image)
        if not self.poses:
            self._start_map(number, tracks)
            return
        self._landmarks.reserve(tracks.ids)
        if estimate := self._landmarks.estimate_pose(tracks.points, tracks.ids):
            self._add_pose(number, tracks, estimate[0])
        elif pose := self._relocalize(tracks):
            self.relocalized_frames.append(number)
            self._add_pose(number, tracks, pose)

    def _start_map(self, number: int, tracks: runtime.Tracks) -> None:
        """Triangulate the first landmarks, if this frame and the reference have enough parallax."""
        shared_count = 0 if self._reference is None else len(np.intersect1d(self._reference[1].ids, tracks.ids))
        if self._reference is None or shared_count < MIN_MAP_SIZE:
            self._reference = (number, tracks)
            return
        reference_number, reference = self._reference
        camera = self._landmarks.camera
        motion = self._tracker.matcher.match(reference.features, tracks.features).pose(camera, camera)
        if motion is None or not motion.translation.any():
            return
        origin = CameraPose(np.eye(3), np.zeros(3))
        pose = CameraPose(motion.rotation, -motion.translation @ motion.rotation)
        landmarks = Landmarks(camera)
        landmarks.reserve(np.r_[reference.ids, tracks.ids])
        landmarks.add_rays(reference, origin)
        landmarks.add_rays(tracks, pose)
        if np.isfinite(landmarks.points[:, 0]).sum() >= max(MIN_MAP_SIZE, MIN_MAP_FRACTION * shared_count):
            self._landmarks = landmarks
            self.poses = {reference_number: origin, number: pose}
            self._add_keyframe(reference)
            self._add_keyframe(tracks)

    def _relocalize(self, tracks: runtime.Tracks) -> CameraPose | None:
        """Return the pose against the landmarks of a keyframe, which the matching tracks then continue."""
        for result in self._index.query(tracks.features, count=3):
            rows, keyframe_rows = result.matches.indices.T
            landmark_ids = self._keyframe_ids[int(result.key)][keyframe_rows]
            if estimate := self._landmarks.estimate_pose(tracks.points[rows], landmark_ids):
                pose, inlier_rows = estimate
                self._landmarks.copy_landmarks(landmark_ids[inlier_rows], tracks.ids[rows[inlier_rows]])
                return pose
        return None

    def _add_pose(self, number: int, tracks: runtime.Tracks, pose: CameraPose) -> None:
        self.poses[number] = pose
        self._landmarks.add_rays(tracks, pose)
        if np.isin(self._keyframe_ids[-1], tracks.ids).mean() < KEYFRAME_OVERLAP:
            self._add_keyframe(tracks)

    def _add_keyframe(self, tracks: runtime.Tracks) -> None:
        self._index.add(len(self._keyframe_ids), tracks.features)
        self._keyframe_ids.append(tracks.ids)


def add_blackouts(frames: Frames) -> Iterator[np.ndarray]:
    """Yield `frames`, with the first BLACKOUT_LENGTH of every BLACKOUT_PERIOD replaced by black ones."""
    for number, image in enumerate(frames):
        yield np.zeros_like(image) if number % BLACKOUT_PERIOD < BLACKOUT_LENGTH else image


def read_positions(path: Path) -> np.ndarray:
    """Return the (N, 3) camera centers in a file whose lines each end with a 4x4 camera-to-world matrix."""
    positions = []
    for line_number, fields in read_table(path, is_header=lambda fields: False):
        if len(fields) < 16:
            raise runtime.InputError(f"{path}, line {line_number}: expected the 16 numbers of a 4x4 matrix at its end")
        positions.append(parse_floats(fields[-16:], path, line_number).reshape(4, 4)[:3, 3])
    return np.reshape(positions, (-1, 3))


def fit_similarity(source: np.ndarray, target: np.ndarray) -> np.ndarray:
    """Return the 3x4 similarity that best maps the (N, 3) points `source` to `target` (Umeyama 1991)."""
    centered = source - source.mean(0)
    left, singular_values, right = np.linalg.svd((target - target.mean(0)).T @ centered)
    signs = np.array([1, 1, np.sign(np.linalg.det(left @ right))])
    linear = (left * signs) @ right * (singular_values @ signs) / np.square(centered).sum()
    return np.c_[linear, target.mean(0) - linear @ source.mean(0)]


def plot_trajectories(path: Path, trajectories: dict[str, np.ndarray], axes: Sequence[int], unit: str) -> None:
    """Plot two `axes` of each (N, 3) trajectory. NaN leaves a gap."""
    styles = {"ground truth": "k--", "estimate": "C0.-", "replay": "C1-", "relocalization": "C3x"}
    figure = Figure(layout="constrained")
    plot = figure.subplots()
    for label, positions in trajectories.items():
        plot.plot(*positions[:, axes].T, styles[label], label=label)
    plot.set(xlabel=f"{'xyz'[axes[0]]} ({unit})", ylabel=f"{'xyz'[axes[1]]} ({unit})")
    plot.axis("equal")
    plot.legend()
    with atomic_write(path) as temporary_path:
        try:
            figure.savefig(temporary_path, format=path.suffix[1:] or "png")
        except ValueError as error:
            raise runtime.InputError(f"cannot write {path}: {error}") from error


def parse_arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    """Parse the command line."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("frames", type=Path, help="a video file, a directory of frames or a ROS bag")
    parser.add_argument("intrinsics", type=Path, help="a text file with the camera's 3x3 matrix")
    parser.add_argument("plot", type=Path, help="the image file to write")
    parser.add_argument(
        "--ground-truth", type=Path, metavar="FILE", help="one line per frame, ending with a 4x4 camera-to-world matrix"
    )
    parser.add_argument("--replay", action="store_true", help="play the video again, with blackouts, and relocalize")
    return parser.parse_args(argv)


@handle_cli_errors
def main(argv: Sequence[str] | None) -> None:
    """Run the odometry, print a summary and write the plot."""
    arguments = parse_arguments(argv)
    frames = Frames(arguments.frames)
    validate_outputs({"plot": arguments.plot}, [*frames.paths, arguments.intrinsics])
    true_positions = arguments.ground_truth and read_positions(arguments.ground_truth)
    odometry = Odometry(runtime.Camera(read_matrix(arguments.intrinsics)))
    frame_count = 0
    for frame_count, image in enumerate(frames, 1):
        odometry.add_frame(frame_count - 1, image)
    if true_positions is not None and len(true_positions) != frame_count:
        raise runtime.InputError(f"{arguments.ground_truth} has {len(true_positions)} poses for {frame_count} frames")
    numbers = list(odometry.poses)
    if arguments.replay and numbers:
        for number, image in enumerate(add_blackouts(frames), frame_count):
            odometry.add_frame(number, image)

    positions = np.full((2 * frame_count, 3), np.nan)  # the first pass, then the replay
    for number, pose in odometry.poses.items():
        positions[number] = pose.center
    right, _, forward = positions[numbers[-1]] if numbers else np.zeros(3)
    print(f"{max(len(numbers) - 1, 0)} steps, ending {right:.2f} to the right and {forward:.2f} forward")

    trajectories = {}
    axes = [0, 2]  # seen from above the first camera
    unit = "baselines"
    if true_positions is not None and numbers:
        similarity = fit_similarity(positions[numbers], true_positions[numbers])
        positions = positions @ similarity[:, :3].T + similarity[:, 3]
        errors = np.linalg.norm(positions[numbers] - true_positions[numbers], axis=1)
        length = np.linalg.norm(np.diff(true_positions, axis=0), axis=1).sum()
        print(f"RMS error {np.sqrt(np.square(errors).mean()):.3f} m over {length:.2f} m, after alignment")
        trajectories["ground truth"] = true_positions
        axes = sorted(true_positions.std(0).argsort()[1:])
        unit = "m"
    trajectories["estimate"] = positions[numbers]
    if arguments.replay and numbers:
        relocalized = np.array([number for number in odometry.relocalized_frames if number >= frame_count], int)
        distances = np.linalg.norm(positions[relocalized] - positions[relocalized - frame_count], axis=1)
        distance = np.nanmax(distances, initial=0)
        print(f"{len(relocalized)} relocalizations in the replay, at most {distance:.3f} {unit} from the first pass")
        trajectories["replay"] = positions[frame_count:]
        trajectories["relocalization"] = positions[relocalized]
    plot_trajectories(arguments.plot, trajectories, axes, unit)


if __name__ == "__main__":
    sys.exit(main())
