"""Nearest-neighbor search, the rotation vote and the guided search."""

import math

import numpy as np

from runtime.backends.gpu.cuda.launch import LaunchConfig, get_constant, get_dtype
from runtime.backends.gpu.cuda.memory import DeviceTensor, allocate_tensor
from runtime.backends.gpu.cuda.stream import Stream
from runtime.backends.gpu.match_state import MatchBuffers, MatchStages

MAX_SEARCH_BLOCK_COUNT = 1024  # beyond this, a block computes several tiles


def normalize_descriptors(stream: Stream, descriptors: DeviceTensor) -> None:
    """Enqueue the scaling of the (N, D) `descriptors` to unit length, in place."""
    row_count, descriptor_dim = descriptors.shape
    stream.launch(
        "normalize_descriptors",
        LaunchConfig.warp_per_item(row_count),
        descriptors=descriptors,
        row_count=row_count,
        descriptor_dim=descriptor_dim,
    )


class NeighborSearch:
    """The searches on `buffers`, for descriptors with `descriptor_dim` elements in `sector_count` sectors."""

    def __init__(self, buffers: MatchBuffers, descriptor_dim: int, sector_count: int) -> None:
        stream = buffers.stream
        config = buffers.config
        self._buffers = buffers
        self._descriptor_dim = descriptor_dim
        self._sector_count = sector_count
        self._full_keys = stream.create_zeroed_tensor(buffers.capacity, get_dtype("TopTwo"))
        self._window_keys = stream.create_zeroed_tensor(buffers.capacity, get_dtype("TopTwo"))
        self._claims = allocate_tensor(buffers.capacity, get_dtype("TopTwo"))  # the best queries of each candidate
        self._vote_keys = stream.create_zeroed_tensor(sector_count * config.rotation_query_count, get_dtype("TopTwo"))
        self._vote_queries = allocate_tensor(config.rotation_query_count, np.int32)
        self._vote_candidates = allocate_tensor(config.rotation_candidate_count, np.int32)
        self._block = (get_constant("SEARCH_BLOCK_SIDE"),) * 2

    def find_neighbors(
        self, mode: str, stages: MatchStages, sector_offset: int = 0, queries: DeviceTensor | None = None
    ) -> None:
        """Enqueue a search that updates the trial's neighbors, ratios and one-to-one assignment.

        Args:
            mode: The name of one of the kernels' `ASSIGN_` constants.
            stages: The stages of this match.
            sector_offset: Is added to the trial's sector.
            queries: Replaces the descriptors of image 0.
        """
        buffers = self._buffers
        block_count = min(_count_tiles(buffers.capacity) ** 2, MAX_SEARCH_BLOCK_COUNT)
        buffers.stream.launch(
            "find_top2_neighbors",
            LaunchConfig((block_count,), self._block),
            inputs=buffers.inputs,
            state=buffers.state,
            query_override=queries,
            descriptor_dim=self._descriptor_dim,
            sector_count=self._sector_count,
            sector_offset=sector_offset,
            full_keys=self._full_keys,
            window_keys=self._window_keys,
        )
        buffers.stream.launch(
            "assign_neighbors",
            LaunchConfig.single_block(),
            inputs=buffers.inputs,
            config=buffers.config_struct,
            state=buffers.state,
            mode=get_constant(mode),
            checks_windows=not stages.is_map,
            includes_competitors=stages.uses_consensus,
            full_keys=self._full_keys,
            window_keys=self._window_keys,
            best=buffers.best,
            claims=self._claims,
            trial=buffers.trial,
        )

    def estimate_rotation(self) -> None:
        """Enqueue the rotation vote, which sets the next trial's sector or skips that trial."""
        buffers = self._buffers
        buffers.stream.launch(
            "select_rotation_voters",
            LaunchConfig.single_block(),
            inputs=buffers.inputs,
            config=buffers.config_struct,
            state=buffers.state,
            best=buffers.best,
            is_matched=buffers.is_matched,
            query_indices=self._vote_queries,
            candidate_indices=self._vote_candidates,
        )
        grid = (_count_tiles(len(self._vote_candidates)), _count_tiles(len(self._vote_queries)), self._sector_count)
        buffers.stream.launch(
            "score_rotations",
            LaunchConfig(grid, self._block),
            inputs=buffers.inputs,
            state=buffers.state,
            query_indices=self._vote_queries,
            candidate_indices=self._vote_candidates,
            descriptor_dim=self._descriptor_dim,
            keys=self._vote_keys,
        )
        buffers.stream.launch(
            "estimate_rotation",
            LaunchConfig.single_block(),
            config=buffers.config_struct,
            state=buffers.state,
            sector_count=self._sector_count,
            keys=self._vote_keys,
        )

    def find_guided_neighbors(self, radius_px: float) -> None:
        """Enqueue the search of the unmatched keypoints within `radius_px` of their predicted positions."""
        buffers = self._buffers
        buffers.stream.launch(
            "find_guided_neighbors",
            LaunchConfig.warp_per_item(buffers.capacity),
            inputs=buffers.inputs,
            state=buffers.state,
            best=buffers.best,
            is_matched=buffers.is_matched,
            descriptor_dim=self._descriptor_dim,
            sector_count=self._sector_count,
            radius_px=radius_px,
            claims=buffers.claims,
            guides=buffers.guides,
        )


def _count_tiles(item_count: int) -> int:
    return max(math.ceil(item_count / get_constant("SEARCH_TILE_SIZE")), 1)
