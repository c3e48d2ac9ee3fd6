"""Matching: one upload, one CUDA graph and one download per pair. A weak pair is then retried."""

import math
from collections.abc import Callable, Mapping
from functools import partial

import numpy as np

from runtime.backends.gpu.consensus import Consensus
from runtime.backends.gpu.cuda.launch import LaunchConfig, get_c_type, get_dtype
from runtime.backends.gpu.cuda.memory import BufferLayout, TransferBuffer
from runtime.backends.gpu.cuda.stream import CudaGraph, Stream
from runtime.backends.gpu.match_state import DeviceView, MatchBuffers, MatchStages
from runtime.backends.gpu.refinement import refine_matches
from runtime.backends.gpu.runners.base import NetworkRunner
from runtime.backends.gpu.search import NeighborSearch
from runtime.backends.gpu.tilt import TiltedDescriber
from runtime.backends.gpu.verification import PatchVerifier
from runtime.core.config import ModelConfig
from runtime.core.matches import Matches
from runtime.core.request import MatchRequest


class MatchingPlan:
    """The buffers and the CUDA graphs for two sets of up to `capacity` descriptors of `descriptor_dim` elements.

    A plan must be discarded after an exception, because the kernels rely on each search being completed.
    """

    def __init__(
        self,
        stream: Stream,
        config: ModelConfig,
        runners: Mapping[str, NetworkRunner],
        verifier: PatchVerifier | None,
        capacity: int,
        descriptor_dim: int,
    ) -> None:
        self._stream = stream
        self._config = config.matching
        self._sector_count = config.sector_count
        self._verifier = verifier
        self._buffers = MatchBuffers(stream, config.matching, capacity)
        self._search = NeighborSearch(self._buffers, descriptor_dim, config.sector_count)
        self._consensus = Consensus(self._buffers)
        self._tilted_describer = None
        if config.matching.tilt_count:
            self._tilted_describer = TiltedDescriber(stream, config, runners["descriptor"], capacity)
        self._output = TransferBuffer(
            BufferLayout(
                result=((), get_dtype("MatchResult")),
                points0=((capacity, 2), np.float32),
                points1=((capacity, 2), np.float32),
                indices=((capacity, 2), np.int64),
                scores=((capacity,), np.float32),
            )
        )
        self._result = get_c_type("MatchResult").from_buffer(self._output.host_bytes)
        self._graphs: dict[tuple[str, MatchStages], CudaGraph] = {}

    def start_match(self, view0: DeviceView, view1: DeviceView, request: MatchRequest, stages: MatchStages) -> None:
        """Enqueue the match and its download."""
        max_ratio = self._config.map_max_ratio if stages.is_map and request.ratio is None else request.ratio
        self._buffers.upload_inputs(view0, view1, request.window, max_ratio)
        self._launch_graph("matching", self._enqueue_match, stages)

    def retry_tilted(self, view0: DeviceView, view1: DeviceView, stages: MatchStages) -> bool:
        """If the completed match has too few inliers, enqueue its retry with tilted patterns, and return True."""
        if not stages.uses_tilts:
            return False
        sufficient_count = self._config.skip_tilt_min_fraction * min(len(view0.features), len(view1.features))
        if not self._config.tilt_min_match_count <= self._result.best.weighted_inlier_count < sufficient_count:
            return False
        assert self._tilted_describer is not None and view0.frame is not None
        self._reopen_best_hypothesis(is_mandatory=False)
        for descriptors in self._tilted_describer.describe_keypoints(view0.features, view0.frame):
            self._search.find_neighbors("ASSIGN_MERGE", stages, queries=descriptors)
        self._launch_graph("the retry of a match", self._enqueue_retry, stages)
        return True

    def retry_verified(self, view0: DeviceView, view1: DeviceView, stages: MatchStages) -> bool:
        """If the completed match has too few distinctive matches, enqueue its verification, and return True."""
        best = self._result.best
        is_weak = best.weighted_distinctive_count < self._config.skip_verifier_min_matches
        if not stages.uses_verifier or not is_weak or not best.putative_count:
            return False
        assert self._verifier is not None and view0.frame is not None and view1.frame is not None
        frames = (view0.frame, view1.frame)
        angle = 2 * math.pi * best.sector / self._sector_count
        self._reopen_best_hypothesis(is_mandatory=True)
        self._verifier.penalize_ratios(self._buffers, frames, best.putative_count, angle)
        self._launch_graph("the retry of a match", self._enqueue_retry, stages)
        return True

    def read_matches(self) -> Matches:
        """Return a copy of the completed match."""
        host = self._output.host
        count = self._result.match_count
        return Matches(
            points0=host["points0"][:count].copy(),
            points1=host["points1"][:count].copy(),
            indices=host["indices"][:count].copy(),
            scores=host["scores"][:count].copy(),
            roll=360 * self._result.best.sector / self._sector_count,
        )

    def _launch_graph(self, name: str, enqueue_work: Callable[[MatchStages], None], stages: MatchStages) -> None:
        graph = self._graphs.get((name, stages))
        if graph is None:
            graph = self._graphs[name, stages] = CudaGraph(self._stream, name)
        graph.launch(partial(enqueue_work, stages))
        self._stream.download(self._output.host_bytes, self._output.device_bytes)

    def _enqueue_match(self, stages: MatchStages) -> None:
        self._search.find_neighbors("ASSIGN_REPLACE", stages)
        if stages.is_map and stages.searches_rotation:
            for sector in range(1, self._sector_count):
                self._search.find_neighbors("ASSIGN_MERGE", stages, sector_offset=sector)
        self._evaluate_trial(stages)
        if not stages.is_map and stages.searches_rotation:
            self._search.estimate_rotation()
            self._search.find_neighbors("ASSIGN_KEEP_STATIC_INLIERS", stages)
            self._evaluate_trial(stages)
        self._complete_matches(stages)

    def _enqueue_retry(self, stages: MatchStages) -> None:
        self._evaluate_trial(stages)
        self._complete_matches(stages)

    def _reopen_best_hypothesis(self, is_mandatory: bool) -> None:
        buffers = self._buffers
        self._stream.launch(
            "reopen_best_hypothesis",
            LaunchConfig.single_block(),
            inputs=buffers.inputs,
            config=buffers.config_struct,
            state=buffers.state,
            is_mandatory=is_mandatory,
            best=buffers.best,
            trial=buffers.trial,
        )

    def _evaluate_trial(self, stages: MatchStages) -> None:
        buffers = self._buffers
        if stages.uses_consensus:
            self._consensus.filter_by_local_affine()
        else:
            self._consensus.filter_by_ratio()
        self._stream.launch(
            "accept_trial",
            LaunchConfig.single_block(),
            inputs=buffers.inputs,
            config=buffers.config_struct,
            state=buffers.state,
            trial=buffers.trial,
            best=buffers.best,
        )

    def _complete_matches(self, stages: MatchStages) -> None:
        """Enqueue the guided search, the refinement and the collection of the result."""
        buffers = self._buffers
        config = self._config
        uses_guides = stages.uses_guided_search or stages.uses_refinement
        if uses_guides:
            self._consensus.predict_positions()
        if stages.uses_guided_search:
            radius_px = config.guided_search_radius_px if stages.uses_refinement else config.guided_inlier_radius_px
            self._search.find_guided_neighbors(radius_px)
        if stages.uses_refinement:
            refine_matches(buffers)
        output = self._output.device
        self._stream.launch(
            "collect_matches",
            LaunchConfig.single_block(),
            inputs=buffers.inputs,
            config=buffers.config_struct,
            state=buffers.state,
            best=buffers.best,
            guides=buffers.guides if uses_guides else None,
            claims=buffers.claims,
            is_refined=stages.uses_refinement,
            inlier_radius_px=config.guided_inlier_radius_px,
            result=output["result"],
            points0=output["points0"],
            points1=output["points1"],
            indices=output["indices"],
            scores=output["scores"],
        )
