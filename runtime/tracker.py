"""Tracking of points through a video."""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import ArrayLike

from runtime.backends.cpu.tracking import TrackTable, VisibleTracks
from runtime.backends.sessions import resolve_thread_count
from runtime.core.features import Features
from runtime.core.frame import Frame
from runtime.core.geometry.overlay import KeypointLayout
from runtime.core.matches import Matches
from runtime.core.validation import validate_integer, validate_points, validate_positive
from runtime.errors import InputError
from runtime.images import Image
from runtime.images.conversion import convert_frame
from runtime.matcher import Matcher
from runtime.pipeline.preprocessing import preprocess_image

MAX_MISSED_FRAMES_LIMIT = 1_000_000


@dataclass(frozen=True, eq=False, repr=False)
class Tracks:
    """The tracks that are visible in one frame, by ascending id."""

    features: Features  # each point, with the descriptor of the last keypoint that was detected on it
    ids: np.ndarray  # (N,) int64; an id is never used for a second track
    ages: np.ndarray  # (N,) int64: the number of earlier frames in which the track was visible
    matches: Matches  # from the last frame that had tracks to this one; `scores` are correlations of pixels

    @property
    def points(self) -> np.ndarray:
        """The (N, 2) float32 positions, in image pixels."""
        return self.features.keypoints

    def __len__(self) -> int:
        return len(self.ids)

    def __repr__(self) -> str:
        return f"Tracks({len(self)}, of which {np.count_nonzero(self.ages == 0)} are new)"


class Tracker:
    """Follows points through the frames of one camera, at sub-pixel accuracy. Use it from one thread at a time.

    Descriptor matches predict each track, and its first patch is then aligned with the frame, so a track needs no
    keypoint to continue. New tracks start on keypoints, in the least covered parts of the image first.

    Args:
        matcher: Extracts and matches each frame. Its `max_keypoints` bounds the number of visible tracks. None uses
            `Matcher()`.
        radius: A point moves at most this many pixels a frame along x and along y, from its guess if it has one.
            None allows any motion.
        max_missed_frames: A track that is not found stays hidden for up to this many consecutive frames, and can then
            return under its id.

    Attributes:
        last: The last result that had any track, or None.

    Raises:
        InputError: an argument has an invalid type or value.
    """

    def __init__(self, matcher: Matcher | None = None, radius: float | None = None, max_missed_frames: int = 3) -> None:
        self.radius = None if radius is None else validate_positive("radius", radius)
        self.max_missed_frames = validate_integer("max_missed_frames", max_missed_frames, 0, MAX_MISSED_FRAMES_LIMIT)
        self.matcher = Matcher() if matcher is None else matcher
        if not isinstance(self.matcher, Matcher):
            raise InputError(f"matcher must be a Matcher, got {type(matcher).__name__}")
        self.last: Tracks | None = None
        self._table = TrackTable(
            config=self.matcher.bundle.config,
            max_track_count=self.matcher.max_keypoints,
            max_missed_frames=self.max_missed_frames,
            thread_count=resolve_thread_count(self.matcher.options.threads),
        )

    def update(self, image: Image, mask: Image | None = None, guess: ArrayLike | None = None) -> Tracks:
        """Advance to the next frame. A call that raises leaves the tracks as they were.

        Args:
            image: The frame, as for `Matcher.extract`.
            mask: An image of the same size. A track is neither started nor found where it is zero.
            guess: (N, 2), where each of `last.points` is expected in `image`. A row of NaN is no guess: that point is
                searched for in the whole image. It requires `radius`.

        Returns:
            The tracks that are visible in `image`.

        Raises:
            InputError: `image`, `mask` or `guess` is invalid.
        """
        expected_points = None if guess is None else self._validate_guess(guess)
        frame = preprocess_image(image, mask, self.matcher.options)
        features = self.matcher.extract_frame(frame)
        gray, frame_mask = _get_pixels(frame, features)
        keypoint_matches = self._match_tracks(features, expected_points)
        visible = self._table.update(gray, frame_mask, features, keypoint_matches.indices)

        track_features = replace(features, frame=features.frame_source, **visible.keypoint_arrays)
        matches = self._create_matches(visible, track_features, keypoint_matches.roll)
        tracks = Tracks(track_features, visible.ids, visible.ages, matches)
        if len(tracks):
            self.last = tracks
        return tracks

    def _validate_guess(self, guess: ArrayLike) -> np.ndarray:
        if self.radius is None:
            raise InputError("guess requires a Tracker with a radius, but radius is None")
        points = validate_points("guess", guess, allow_nan=True)
        if self.last is not None and len(points) != len(self.last):
            raise InputError(f"guess has {len(points)} points, expected one for each of the {len(self.last)} in last")
        return points

    def _match_tracks(self, features: Features, guess: np.ndarray | None) -> Matches:
        """Match some of the live tracks with the keypoints of the next frame."""
        queries = self._table.select_queries(guess, self.radius)
        if self.last is None:
            return Matches.empty()
        query_features = replace(self.last.features, frame=None, **queries.keypoint_arrays)
        if self.radius is None:
            return self.matcher.match(query_features, features, refine=False)
        return self.matcher.match(query_features, features, guess=queries.centers, radius=queries.radii, refine=False)

    def _create_matches(self, visible: VisibleTracks, features: Features, roll: float) -> Matches:
        if self.last is None:
            return Matches.empty()
        previous = self.last.features
        rows = np.flatnonzero(visible.previous_rows >= 0)
        previous_rows = visible.previous_rows[rows]
        return Matches(
            points0=previous.keypoints.take(previous_rows, 0),
            points1=features.keypoints.take(rows, 0),
            indices=np.stack([previous_rows, rows], 1),
            scores=visible.correlations[rows],
            roll=roll,
            layout=KeypointLayout(previous.keypoints, features.keypoints, previous.image_size, features.image_size),
        )


def _get_pixels(frame: Frame, features: Features) -> tuple[np.ndarray, np.ndarray | None]:
    """Return `convert_frame(frame)`, from the conversion that extraction has done if there can be no mask."""
    has_alpha = frame.pixels.shape[2:] == (4,)
    gray = None if frame.mask is not None or has_alpha else features.frame
    return convert_frame(frame) if gray is None else (gray, None)
