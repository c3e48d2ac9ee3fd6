"""Local affine motion: which matches move as their neighbors do, and where other keypoints should be.

Each point gets the affine motion that fits the seed matches around it, by weighted least squares. Seeds that their own
neighbors contradict lose their weight, by iteratively reweighted least squares (IRLS). Points are in pixels of an image
of `MatchingConfig.reference_image_area`; inside the fit they are centered and measured in seed radii.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from runtime.core.config import MatchingConfig
from runtime.core.constants import AFFINE_DAMPING, MIN_DETERMINANT, MIN_TOTAL_WEIGHT


class LocalMotion(NamedTuple):
    """The affine motion at each of N points of image 0."""

    positions: Tensor  # (N, 2) in image 1
    affines: Tensor  # (N, 2, 2): the derivative of the position in image 1 by that in image 0
    is_supported: Tensor  # (N,) whether the seeds around the point have enough weight
    mean_residual: Tensor  # (N,) of those seeds, in pixels
    global_affine: Tensor  # (2, 2), fitted to all seeds


def filter_by_local_affine(points0: Tensor, points1: Tensor, ratios: Tensor, config: MatchingConfig) -> Tensor:
    """Return the (M,) inlier mask of the matches between (M, 2) `points0` and `points1` with distance `ratios`.

    The seeds are the matches of lowest ratio. A seed's weight depends on its distance in both images, so that surfaces
    with different motions do not disturb each other.
    """
    matches = torch.cat([points0, points1], 1)
    seed_indices = ratios.argsort(stable=True)[: config.max_seed_count]
    priors = ((1 - ratios[seed_indices]) / (1 - config.always_accept_ratio)).clamp(0, 1)
    motion = _fit_local_affines(matches, matches[seed_indices], priors, config, use_global_prior=False)

    residuals = (motion.positions - points1).norm(dim=1)
    growth = (config.tolerance_growth_rate * (config.tolerance_growth_ratio - ratios).relu()).exp()
    tolerances = (config.inlier_tolerance_px + config.local_residual_weight * motion.mean_residual) * growth
    is_consistent = (residuals < tolerances) & (ratios < 1)
    is_inlier = torch.where(motion.is_supported, is_consistent, ratios < config.unsupported_max_ratio)
    return is_inlier | (ratios < config.always_accept_ratio)


def predict_positions(keypoints: Tensor, points0: Tensor, points1: Tensor, config: MatchingConfig) -> LocalMotion:
    """Return the motion at the (N, 2) `keypoints` of image 0, from the leading matches of `points0` and `points1`.

    A motion counts as supported only where the matches around the keypoint also agree with each other.
    """
    seeds = torch.cat([points0, points1], 1)[: config.max_guide_match_count]
    motion = _fit_local_affines(keypoints, seeds, torch.ones_like(seeds[:, 0]), config, use_global_prior=True)
    return motion._replace(is_supported=motion.is_supported & (motion.mean_residual < config.max_local_residual_px))


def _fit_local_affines(
    points: Tensor, seeds: Tensor, priors: Tensor, config: MatchingConfig, use_global_prior: bool
) -> LocalMotion:
    """Fit the (S, 4) `seeds`, rows of (x0, y0, x1, y1), around (N, 2) or (N, 4) `points`.

    Distances are measured over the columns that `points` has. With `use_global_prior`, the damping pulls each affine
    toward the one that fits all seeds; without it, toward zero.
    """
    axis_count = points.shape[1]
    center = seeds.mean(0)
    points = (points - center[:axis_count]) / config.seed_radius_px
    seeds = (seeds - center) / config.seed_radius_px
    no_prior = seeds.new_zeros(2, 2)

    def fit_motion(targets: Tensor, spatial_weights: Tensor, weights: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        global_affine = _solve_affines(targets.new_zeros(1, 2), seeds, weights[None], no_prior)[1][0]
        prior = global_affine if use_global_prior else no_prior
        return *_solve_affines(targets[:, :2], seeds, spatial_weights * weights, prior), global_affine

    weights = priors
    among_seeds = _compute_spatial_weights(seeds[:, :axis_count], seeds)
    for scale in config.irls_scales_px:
        residuals = (fit_motion(seeds, among_seeds, weights)[0] - seeds[:, 2:]).norm(dim=1) * config.seed_radius_px
        weights = _compute_robust_weights(priors, residuals, scale)

    spatial_weights = _compute_spatial_weights(points, seeds)
    positions, affines, global_affine = fit_motion(points, spatial_weights, weights)
    lenient_weights = _compute_robust_weights(priors, residuals, config.irls_scales_px[0])
    return LocalMotion(
        positions=positions * config.seed_radius_px + center[2:],
        affines=affines,
        is_supported=spatial_weights @ weights > config.min_seed_weight,
        mean_residual=spatial_weights @ (lenient_weights * residuals) / (spatial_weights @ lenient_weights + 1e-12),
        global_affine=global_affine,
    )


def _compute_spatial_weights(points: Tensor, seeds: Tensor) -> Tensor:
    """Return (N, S) weights. They vanish at distance 0, so that a match does not support itself."""
    squared_distances = (points.T[:, :, None] - seeds.T[: points.shape[1], None]).square().sum(0)
    closeness = 1 / (1 + squared_distances)
    return closeness**3 * (1 - closeness)


def _compute_robust_weights(priors: Tensor, residuals: Tensor, scale: float) -> Tensor:
    """Return `priors` times the Geman-McClure weight of each residual."""
    return priors / (1 + (residuals / scale).square()).square()


def _solve_affines(points: Tensor, seeds: Tensor, weights: Tensor, prior: Tensor) -> tuple[Tensor, Tensor]:
    """Return the (N, 2) positions and (N, 2, 2) affines of `points` under (N, S) seed `weights`."""
    weights = weights / weights.sum(1, keepdim=True).clamp(min=MIN_TOTAL_WEIGHT)
    mean = weights @ seeds
    second_moments = weights @ (seeds[:, :, None] * seeds[:, None, :2]).flatten(1)
    covariance = second_moments.reshape(-1, 4, 2) - mean[:, :, None] * mean[:, None, :2]

    xx = covariance[:, 0, 0] + AFFINE_DAMPING
    xy = covariance[:, 0, 1]
    yy = covariance[:, 1, 1] + AFFINE_DAMPING
    determinant = (xx * yy - xy * xy).clamp(min=MIN_DETERMINANT)
    inverse = (torch.stack([yy, -xy, -xy, xx], 1) / determinant[:, None]).reshape(-1, 2, 2)
    affines = (covariance[:, 2:] + AFFINE_DAMPING * prior) @ inverse
    return mean[:, 2:] + (affines @ (points - mean[:, :2])[:, :, None])[:, :, 0], affines
