"""Sub-pixel alignment of matches by the inverse compositional Lucas-Kanade method, invariant to gain and bias."""

import torch
from torch import Tensor
from torch.nn import functional as F

from runtime.core.config import MatchingConfig
from runtime.core.constants import GAIN_DAMPING, MAX_BLUR_RADIUS_PX, MAX_ZOOM, PATCH_VARIANCE_EPSILON
from train.ops.filters import blur_image


def compute_zoom(affines: Tensor) -> Tensor:
    """Return the scale change of each of the (..., 2, 2) `affines`."""
    determinants = affines[..., 0, 0] * affines[..., 1, 1] - affines[..., 0, 1] * affines[..., 1, 0]
    return determinants.abs().sqrt().clamp(1 / MAX_ZOOM, MAX_ZOOM)


def blur_frame(frame: Tensor, zoom: float, config: MatchingConfig) -> Tensor:
    """Return the (H, W) `frame` in float32, as sharp as the other frame, which shows the scene `zoom` times smaller."""
    sigma = config.refinement_blur_sigma_px * max(zoom, 1)
    radius = min(int(3 * sigma), MAX_BLUR_RADIUS_PX)
    offsets = torch.arange(-radius, radius + 1, device=frame.device)
    taps = (-offsets * offsets / (2 * sigma**2)).softmax(0)
    return blur_image(frame.float(), taps)


def align_patches(
    image0: Tensor, image1: Tensor, points0: Tensor, points1: Tensor, affines: Tensor, config: MatchingConfig
) -> tuple[Tensor, Tensor]:
    """Move each of `points1` so that the patch around it equals the patch around its point in `points0`.

    Args:
        image0: The blurred (H0, W0) frame 0.
        image1: The blurred (H1, W1) frame 1.
        points0: (M, 2) in `image0`.
        points1: (M, 2) in `image1`.
        affines: (M, 2, 2), the local derivative of the position in `image1` by that in `image0`.
        config: The refinement's parameters.

    Returns:
        The (M, 2) aligned points, and an (M,) mask of those that are valid.
    """
    size = config.refinement_patch_size
    steps = torch.arange(size + 2, device=points0.device) - (size + 1) / 2
    padded_grid = torch.stack(torch.meshgrid(steps, steps, indexing="xy"), -1)
    grid = padded_grid[1:-1, 1:-1].reshape(-1, 2)
    weights = (-grid.square().sum(1) / (2 * (size / 3) ** 2)).softmax(0)
    spacing = config.refinement_spacing_px * (1 / compute_zoom(affines)).clamp(min=1)

    padded = _sample_image(image0, points0[:, None] + spacing[:, None, None] * padded_grid.reshape(-1, 2))
    padded = padded.reshape(-1, size + 2, size + 2)
    template, template_std = _standardize_patches(padded[:, 1:-1, 1:-1].flatten(1), weights)
    differences = [padded[:, 1:-1, 2:] - padded[:, 1:-1, :-2], padded[:, 2:, 1:-1] - padded[:, :-2, 1:-1]]
    gradients = torch.stack(differences, 1).flatten(2) / (2 * template_std[:, None])
    # The parameters are the shift, the error of the affine, the gain and the bias. Only the shift is applied, but
    # solving for the others too keeps them from biasing it.
    affine_derivatives = (gradients[:, :, None] * grid.T).flatten(1, 2)
    jacobians = torch.cat([gradients, affine_derivatives, template[:, None], torch.ones_like(template[:, None])], 1)
    damping = [config.refinement_damping] * 2 + [config.refinement_affine_damping] * 4 + [GAIN_DAMPING] * 2
    hessians = (jacobians * weights) @ jacobians.mT + weights.new_tensor(damping).diag()
    update_matrices = torch.linalg.inv_ex(hessians).inverse[:, :2] @ (jacobians * weights)

    axes = affines * spacing[:, None, None]
    shifts = torch.zeros_like(points1)
    for _ in range(config.refinement_iteration_count):
        samples = _sample_image(image1, points1[:, None] + (grid + shifts[:, None]) @ axes.mT)
        patches = _standardize_patches(samples, weights)[0]
        shifts = shifts - (update_matrices @ patches[:, :, None])[:, :, 0]
    aligned = points1 + (axes @ shifts[:, :, None])[:, :, 0]

    is_correlated = (patches * template) @ weights > config.refinement_min_correlation
    is_inside = ((aligned > 0) & (aligned < aligned.new_tensor(image1.shape[::-1]) - 1)).all(1)
    return aligned, is_correlated & is_inside & (shifts.norm(dim=1) < config.refinement_max_shift)


def _sample_image(image: Tensor, points: Tensor) -> Tensor:
    """Return the bilinear values at (M, P, 2) `points`. Beyond its edge, `image` repeats its last pixel."""
    grid = (2 * points.nan_to_num() + 1) / points.new_tensor(image.shape[::-1]) - 1
    return F.grid_sample(image[None, None], grid[None], padding_mode="border", align_corners=False)[0, 0]


def _standardize_patches(patches: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    """Return (M, P) `patches` with a weighted mean of 0 and variance of 1, and their (M, 1) standard deviations."""
    centered = patches - (patches @ weights)[:, None]
    std = (centered.square() @ weights + PATCH_VARIANCE_EPSILON).sqrt()[:, None]
    return centered / std, std
