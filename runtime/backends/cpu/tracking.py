"""The host side of `kernels/tracking/`."""

from typing import Any, NamedTuple

import numpy as np

from runtime.backends.cpu.keypoint_arrays import allocate_keypoint_arrays
from runtime.backends.cpu.loader import allocate_aligned, load_core
from runtime.backends.cpu.matching import create_config_struct
from runtime.backends.cpu.thread_pool import ThreadPool
from runtime.core.config import ModelConfig
from runtime.core.features import PER_KEYPOINT_FIELDS, Features

_NO_GUESS = np.empty((0, 2), np.float32)
_NO_MASK = np.empty((0, 0), bool)


class Queries(NamedTuple):
    """The tracks to match with the next frame."""

    keypoint_arrays: dict[str, Any]  # the per-keypoint fields of `Features`
    centers: np.ndarray  # (N, 2) of their search windows; NaN for none
    radii: np.ndarray  # (N,)


class VisibleTracks(NamedTuple):
    """The tracks in one frame, by ascending id."""

    keypoint_arrays: dict[str, Any]
    ids: np.ndarray
    ages: np.ndarray
    previous_rows: np.ndarray  # in the last result that had tracks, or -1
    correlations: np.ndarray  # of each template with the frame


class TrackTable:
    """The live tracks of one video. It can be copied and pickled.

    Args:
        config: The model's configuration.
        max_track_count: Of visible tracks.
        max_missed_frames: A track that is missed in more consecutive frames ends.
        thread_count: The threads that share the alignment.
    """

    def __init__(self, config: ModelConfig, max_track_count: int, max_missed_frames: int, thread_count: int) -> None:
        core = load_core()
        self._arguments = (config, max_track_count, max_missed_frames, thread_count)
        self._kernels = core.tracking
        self._pool = ThreadPool(core, thread_count)
        self._config_struct = create_config_struct(core, config.matching)
        self._dimension = config.descriptor_dim
        self._max_track_count = max_track_count
        self._max_missed_frames = max_missed_frames
        self._state = allocate_aligned(self._kernels.get_state_size(max_track_count, self._dimension))
        self._state[:] = 0
        self._workspace = allocate_aligned(0)

    def __reduce__(self) -> tuple[Any, ...]:
        return TrackTable, self._arguments, self._state

    def __setstate__(self, state: np.ndarray) -> None:
        self._state[:] = state

    def select_queries(self, guess: np.ndarray | None, radius: float | None) -> Queries:
        """Begin a frame. `guess` is (N, 2) float32, for the tracks of the last result that had any."""
        capacity = self._kernels.MAX_QUERY_COUNT
        arrays = allocate_keypoint_arrays(capacity, self._dimension)
        centers = np.empty((capacity, 2), np.float32)
        radii = np.empty(capacity, np.float32)
        count = self._kernels.select_queries(
            tracker=self._create_tracker_struct(),
            guess=_NO_GUESS if guess is None else guess,
            radius=radius or 0.0,
            queries=self._kernels.KeypointArrays(**arrays),
            centers=centers,
            radii=radii,
        )
        return Queries(_take_rows(arrays, count), centers[:count], radii[:count])

    def update(
        self, gray: np.ndarray, mask: np.ndarray | None, features: Features, match_indices: np.ndarray
    ) -> VisibleTracks:
        """Finish the frame `gray`, given the (M, 2) matches between the last queries and its `features`."""
        kernels = self._kernels
        workspace_size = kernels.get_workspace_size(self._max_track_count, *gray.shape)
        if len(self._workspace) < workspace_size:
            self._workspace = allocate_aligned(workspace_size)
        # `KeypointArrays` takes writable arrays, and the descriptors of a GPU backend are read-only.
        frame_arrays = {name: np.require(getattr(features, name), requirements="W") for name in PER_KEYPOINT_FIELDS}
        frame = kernels.TrackedFrame(
            gray=np.ascontiguousarray(gray),
            mask=_NO_MASK if mask is None else np.ascontiguousarray(mask),
            image_width=features.image_size[0],
            image_height=features.image_size[1],
            features=kernels.KeypointArrays(**frame_arrays),
        )
        keypoint_arrays = allocate_keypoint_arrays(self._max_track_count, self._dimension)
        arrays: dict[str, Any] = {
            name: np.empty(self._max_track_count, np.int64) for name in ("ids", "ages", "previous_rows")
        }
        arrays["correlations"] = np.empty(self._max_track_count, np.float32)
        count = kernels.update_tracks(
            pool=self._pool.handle,
            config=self._config_struct,
            tracker=self._create_tracker_struct(),
            frame=frame,
            match_indices=np.ascontiguousarray(match_indices),
            output=kernels.TrackArrays(features=kernels.KeypointArrays(**keypoint_arrays), **arrays),
            workspace=self._workspace,
        )
        return VisibleTracks(_take_rows(keypoint_arrays, count), **_take_rows(arrays, count))

    def _create_tracker_struct(self) -> Any:
        return self._kernels.Tracker(self._state, self._max_track_count, self._dimension, self._max_missed_frames)


def _take_rows(arrays: dict[str, Any], count: int) -> dict[str, Any]:
    return {name: array[:count] for name, array in arrays.items()}
