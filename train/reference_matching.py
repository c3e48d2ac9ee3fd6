"""The matching policy in PyTorch, which `train.reference.Reference.match` runs."""

import math
from collections.abc import Callable
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from runtime.core.config import ModelConfig, SamplingPattern
from runtime.core.constants import NO_SIMILARITY
from runtime.core.features import Features
from runtime.core.matches import Matches
from runtime.core.request import MatchRequest
from train.ops.consensus import LocalMotion, filter_by_local_affine, predict_positions
from train.ops.patches import build_pyramid, sample_patches
from train.ops.refinement import align_patches, blur_frame, compute_zoom
from train.ops.search import (
    Neighbors,
    Window,
    compute_ratios,
    enforce_one_to_one,
    estimate_rotation,
    find_nearest_neighbors,
    include_competitors,
    is_in_window,
    merge_neighbors,
    normalize_descriptors,
    select_neighbors,
    shift_descriptors,
)


class Networks(Protocol):
    """The members of `train.reference.Reference` that a match uses."""

    @property
    def config(self) -> ModelConfig: ...

    @property
    def device(self) -> torch.device | str: ...

    @property
    def verifier(self) -> Callable[[Tensor, Tensor], Tensor] | None: ...

    def describe(
        self, levels: list[Tensor], pattern: SamplingPattern, points: Tensor, scales: Tensor, angles: Tensor
    ) -> list[Tensor]: ...

    def verify(self, patches0: Tensor, patches1: Tensor) -> Tensor: ...


class _View:
    """One side of a match, as tensors."""

    def __init__(self, features: Features, networks: Networks) -> None:
        def to_tensor(array: np.ndarray) -> Tensor:
            return torch.tensor(array, device=networks.device)

        self.points = to_tensor(features.keypoints)
        self.descriptors = normalize_descriptors(to_tensor(features.descriptors))
        self.sizes = to_tensor(features.sizes)
        self.angles = to_tensor(features.angles)
        self.frame = None if features.frame is None else to_tensor(features.frame)
        area_ratio = math.prod(features.image_size) / networks.config.matching.reference_image_area
        self.threshold_scale = math.sqrt(max(area_ratio, 1))
        frame_size = features.image_size if self.frame is None else self.frame.shape[::-1]
        self.frame_scale = self.points.new_tensor(frame_size) / self.points.new_tensor(features.image_size)

    def to_frame(self, points: Tensor) -> Tensor:
        return points * self.frame_scale + (self.frame_scale - 1) / 2

    def get_frame(self) -> Tensor:
        assert self.frame is not None
        return self.frame


class _Hypothesis(NamedTuple):
    """The putative matches at one rotation. Each tensor has one element per keypoint of image 0."""

    sector: int
    neighbors: Neighbors
    ratios: Tensor
    is_putative: Tensor  # the keypoint has kept its neighbor in the one-to-one assignment
    is_static: Tensor  # its neighbor is at its own position
    is_inlier: Tensor


class PairMatcher:
    """The matching policy for one pair of non-empty feature sets."""

    def __init__(self, networks: Networks, features0: Features, features1: Features, request: MatchRequest) -> None:
        self.networks = networks
        self.config = networks.config.matching
        self.request = request
        self.view0 = _View(features0, networks)
        self.view1 = _View(features1, networks)
        self.sector_count = 1 if request.upright else networks.config.sector_count
        self.has_frames = self.view0.frame is not None and self.view1.frame is not None
        self.is_map = not (features0.is_single_image and features1.is_single_image)
        self.max_ratio = self.config.map_max_ratio if self.is_map and request.ratio is None else request.ratio
        self.min_keypoint_count = min(len(features0), len(features1))
        self.window = None
        if request.window is not None:
            centers = self.view0.points.new_tensor(request.window.centers)
            self.window = Window(centers, centers.new_tensor(request.window.half_sizes), self.view1.points)

    def match(self) -> Matches:
        """Run the stages that the configuration and the request select, and return the matches."""
        config = self.config
        if self.is_map:
            return self._collect_matches(self._match_all_rotations())
        hypothesis = self._match_best_rotation()
        uses_consensus = self.max_ratio is None
        if config.tilt_count and self.has_frames and uses_consensus and self.window is None:
            inlier_count = self._count_matches(hypothesis, hypothesis.is_inlier)
            if config.tilt_min_match_count <= inlier_count < config.skip_tilt_min_fraction * self.min_keypoint_count:
                hypothesis = self._retry_tilted(hypothesis)
        has_verifier = self.networks.verifier is not None and self.request.verify and self.has_frames
        if has_verifier and self._count_distinctive_matches(hypothesis) < config.skip_verifier_min_matches:
            hypothesis = self._verify_matches(hypothesis)
        if config.use_guided_matching and uses_consensus:
            return self._match_guided(hypothesis)
        return self._collect_matches(hypothesis)

    def _match_all_rotations(self) -> _Hypothesis:
        """Match keypoints that share no image, and hence no rotation: each pair counts at its best one."""
        neighbors = self._search(self.view0.descriptors, 0, self.window)
        for sector in range(1, self.sector_count):
            neighbors = merge_neighbors(neighbors, self._search(self.view0.descriptors, sector, self.window))
        return self._filter_matches(0, neighbors)

    def _match_best_rotation(self) -> _Hypothesis:
        """Match upright and, unless that is conclusive, at the rotation that the non-static keypoints vote for."""
        config = self.config
        upright = self._filter_matches(0, self._search_at_rotation(0))
        required_count = config.skip_rotation_min_fraction * max(self.min_keypoint_count, config.rotation_query_count)
        if self.sector_count == 1 or self._count_distinctive_matches(upright) >= required_count:
            return upright

        is_pinned = upright.is_static & upright.is_inlier
        queries = self.view0.descriptors[~is_pinned]
        candidates = self.view1.descriptors[self._find_unmatched_candidates(upright.neighbors.indices[is_pinned])]
        margin = min(int(is_pinned.sum()), config.max_rotation_margin)
        # The edges of a large overlay vote for sector 0 whatever the scene does, so the best other one is tried.
        first_sector = int(margin == config.max_rotation_margin)
        sector = estimate_rotation(queries, candidates, self.sector_count, config, first_sector)
        if sector == 0:
            return upright
        # Static inliers may be an overlay, which does not rotate with the scene, so they count for both rotations.
        neighbors = select_neighbors(is_pinned, upright.neighbors, self._search_at_rotation(sector))
        rotated = self._filter_matches(sector, neighbors)
        return rotated if rotated.is_inlier.sum() > upright.is_inlier.sum() + margin else upright

    def _search_at_rotation(self, sector: int) -> Neighbors:
        """Search within the windows, unless the motion exceeds them: false matches there can be coherent."""
        queries = self.view0.descriptors
        window = self.window
        if window is None:
            return self._search(queries, sector, None)

        probe_count = min(self.config.window_probe_count, len(queries))
        rows = torch.arange(probe_count, device=queries.device) * len(queries) // probe_count
        probes = self._search(queries[rows], sector, None)
        is_inside = is_in_window(self.view1.points[probes.indices], window.centers[rows], window.half_sizes[rows])
        is_counted = (compute_ratios(probes) < self.config.distinctive_ratio) & ~self._find_static(probes, rows)
        if (is_counted & ~is_inside).sum() <= (is_counted & is_inside).sum():
            return self._search(queries, sector, window)

        neighbors = self._search(queries, sector, None)
        is_inside = is_in_window(self.view1.points[neighbors.indices], window.centers, window.half_sizes)
        return neighbors._replace(
            indices=torch.where(is_inside, neighbors.indices, -1),
            similarity=torch.where(is_inside, neighbors.similarity, NO_SIMILARITY),
        )

    def _search(self, queries: Tensor, sector: int, window: Window | None) -> Neighbors:
        shifted = shift_descriptors(queries, sector, self.sector_count)
        neighbors = find_nearest_neighbors(shifted, self.view1.descriptors, window)
        if window is None and len(self.view1.points) > 1:
            return neighbors
        # Among few candidates, a low ratio is weak evidence.
        second_similarity = neighbors.second_similarity.clamp(min=self.config.min_second_similarity)
        return neighbors._replace(second_similarity=second_similarity)

    def _filter_matches(self, sector: int, neighbors: Neighbors, ratio_penalty: Tensor | float = 1) -> _Hypothesis:
        is_putative = enforce_one_to_one(neighbors)
        uses_consensus = self.max_ratio is None
        ratios = compute_ratios(include_competitors(neighbors, is_putative) if uses_consensus else neighbors)
        ratios = ratios * ratio_penalty
        is_inlier = is_putative.clone()
        if self.max_ratio is not None:
            is_inlier &= ratios < self.max_ratio
        elif is_putative.any():
            points0 = self.view0.points[is_putative] / self.view0.threshold_scale
            points1 = self.view1.points[neighbors.indices[is_putative]] / self.view1.threshold_scale
            is_inlier[is_putative] = filter_by_local_affine(points0, points1, ratios[is_putative], self.config)
        return _Hypothesis(sector, neighbors, ratios, is_putative, self._find_static(neighbors), is_inlier)

    def _find_static(self, neighbors: Neighbors, rows: Tensor | slice = slice(None)) -> Tensor:
        radius = self.config.static_radius_px * self.view1.threshold_scale
        is_static = is_in_window(self.view1.points[neighbors.indices], self.view0.points[rows], radius)
        return is_static & (neighbors.indices >= 0)

    def _find_unmatched_candidates(self, matched_indices: Tensor) -> Tensor:
        is_unmatched = torch.ones_like(self.view1.sizes, dtype=torch.bool)
        is_unmatched[matched_indices] = False
        return is_unmatched

    def _count_matches(self, hypothesis: _Hypothesis, is_counted: Tensor) -> float:
        static_count = int((is_counted & hypothesis.is_static).sum())
        return int(is_counted.sum()) - static_count + self.config.static_match_weight * static_count

    def _count_distinctive_matches(self, hypothesis: _Hypothesis) -> float:
        is_distinctive = hypothesis.is_putative & (hypothesis.ratios < self.config.distinctive_ratio)
        return self._count_matches(hypothesis, is_distinctive)

    def _retry_tilted(self, hypothesis: _Hypothesis) -> _Hypothesis:
        """Describe image 0 again with each tilted pattern, and let each keypoint use its most similar variant."""
        view = self.view0
        pattern = self.networks.config.pattern
        levels = build_pyramid(view.get_frame(), pattern)
        # Rounding restores the scales of the extraction, whose powers of two select the pyramid levels.
        scales = ((view.sizes * view.frame_scale.max() * 16).round() / 16).clamp(1, pattern.max_scale)
        neighbors = hypothesis.neighbors
        for tilted_pattern in self.networks.config.tilted_patterns:
            descriptors = self.networks.describe(
                levels, tilted_pattern, view.to_frame(view.points), scales, view.angles
            )[0]
            neighbors = merge_neighbors(neighbors, self._search(descriptors, hypothesis.sector, None))
        tilted = self._filter_matches(hypothesis.sector, neighbors)
        return tilted if tilted.is_inlier.sum() > hypothesis.is_inlier.sum() else hypothesis

    def _verify_matches(self, hypothesis: _Hypothesis) -> _Hypothesis:
        """Raise the ratios of the putative matches that the verifier rejects, and filter again."""
        pattern = self.networks.config.verifier_pattern
        assert pattern is not None
        rows = hypothesis.is_putative
        if not rows.any():
            return hypothesis

        def sample_view(view: _View, points: Tensor, angle: float) -> Tensor:
            ones = torch.ones_like(points[:, 0])
            levels = build_pyramid(view.get_frame(), pattern)
            return sample_patches(levels, pattern, view.to_frame(points), ones, ones * angle)

        angle = 2 * math.pi * hypothesis.sector / self.sector_count
        patches0 = sample_view(self.view0, self.view0.points[rows], 0)
        patches1 = sample_view(self.view1, self.view1.points[hypothesis.neighbors.indices[rows]], angle)
        probabilities = self.networks.verify(patches0, patches1)
        ratio_penalty = torch.ones_like(hypothesis.ratios)
        ratio_penalty[rows] = 1 + self.config.verifier_weight * (1 - probabilities)
        return self._filter_matches(hypothesis.sector, hypothesis.neighbors, ratio_penalty)

    def _match_guided(self, hypothesis: _Hypothesis) -> Matches:
        """Add matches where the inliers predict them, and refine all matches."""
        config = self.config
        view1 = self.view1
        should_refine = self.request.refine and self.has_frames
        is_inlier = hypothesis.is_inlier
        neighbors = hypothesis.neighbors
        guide_rows = self._select_guide_matches(hypothesis)
        if not len(guide_rows):
            return self._collect_matches(hypothesis)
        motion = self._predict_motion(guide_rows, view1.points[neighbors.indices[guide_rows]])

        is_guided = torch.zeros_like(is_inlier)
        if self.window is None:
            radius = config.guided_search_radius_px if should_refine else config.guided_inlier_radius_px
            is_unmatched = self._find_unmatched_candidates(neighbors.indices[is_inlier])
            window = Window(
                centers=torch.where((motion.is_supported & ~is_inlier)[:, None], motion.positions, math.nan),
                half_sizes=torch.full_like(motion.positions, radius * view1.threshold_scale),
                candidate_points=torch.where(is_unmatched[:, None], view1.points, math.nan),
            )
            guided = self._search(self.view0.descriptors, hypothesis.sector, window)
            is_guided = enforce_one_to_one(guided) & (guided.similarity > config.guided_min_similarity)
            neighbors = select_neighbors(is_guided, guided, neighbors)

        points1 = view1.points[neighbors.indices]
        if should_refine:
            rows = is_inlier | is_guided
            points1[rows] = self._refine_points(rows, points1[rows], motion)
            is_guided &= is_in_window(points1, motion.positions, config.guided_inlier_radius_px * view1.threshold_scale)
        return self._collect_matches(hypothesis._replace(neighbors=neighbors, is_inlier=is_inlier | is_guided), points1)

    def _select_guide_matches(self, hypothesis: _Hypothesis) -> Tensor:
        """Return evenly spaced inliers, as an overlay has the strongest keypoints. Under a rotation, none is static."""
        is_eligible = hypothesis.is_inlier & ~hypothesis.is_static if hypothesis.sector else hypothesis.is_inlier
        rows = is_eligible.nonzero()[:, 0]
        guide_count = min(len(rows), self.config.max_guide_match_count)
        return rows[torch.arange(len(rows), device=rows.device) * guide_count % len(rows) < guide_count]

    def _predict_motion(self, rows: Tensor, points1: Tensor) -> LocalMotion:
        """Return the motion of every keypoint of image 0, in image pixels, from the matches `points1` of `rows`."""
        scale0 = self.view0.threshold_scale
        scale1 = self.view1.threshold_scale
        keypoints = self.view0.points / scale0
        motion = predict_positions(keypoints, keypoints[rows], points1 / scale1, self.config)
        return motion._replace(
            positions=motion.positions * scale1,
            affines=motion.affines * (scale1 / scale0),
            global_affine=motion.global_affine * (scale1 / scale0),
        )

    def _refine_points(self, rows: Tensor, points1: Tensor, motion: LocalMotion) -> Tensor:
        """Return `points1`, the matches of the keypoints `rows`, aligned where that succeeds within their windows."""
        view0 = self.view0
        view1 = self.view1
        frame_ratio = view1.frame_scale.max() / view0.frame_scale.max()
        zoom = float(compute_zoom(motion.global_affine * frame_ratio).nan_to_num(1))
        frame_points1 = view1.to_frame(points1)
        aligned, is_valid = align_patches(
            blur_frame(view0.get_frame(), 1 / zoom, self.config),
            blur_frame(view1.get_frame(), zoom, self.config),
            view0.to_frame(view0.points[rows]),
            frame_points1,
            motion.affines[rows] * frame_ratio,
            self.config,
        )
        refined = points1 + (aligned - frame_points1) / view1.frame_scale
        if self.window is not None:
            is_valid &= is_in_window(refined, self.window.centers[rows], self.window.half_sizes[rows])
        return torch.where(is_valid[:, None], refined, points1)

    def _collect_matches(self, hypothesis: _Hypothesis, points1: Tensor | None = None) -> Matches:
        rows = hypothesis.is_inlier.nonzero()[:, 0]
        columns = hypothesis.neighbors.indices[rows]
        return Matches(
            points0=self.view0.points[rows].cpu().numpy(),
            points1=(self.view1.points[columns] if points1 is None else points1[rows]).cpu().numpy(),
            indices=torch.stack([rows, columns], 1).cpu().numpy(),
            scores=hypothesis.neighbors.similarity[rows].cpu().numpy(),
            roll=360 * hypothesis.sector / self.sector_count,
        )
