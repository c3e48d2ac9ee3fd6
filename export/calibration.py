"""Calibration data: typical inputs of a model's networks, from augmented views of the sample images."""

from collections.abc import Sequence

import numpy as np
import torch

from export.sessions import FeedDict
from runtime import samples
from runtime.core.orientation import compute_sector_fft
from runtime.errors import ModelError
from train.data.photos import PhotoCollection
from train.data.view_pairs import AugmentationConfig, sample_synthetic_pair
from train.models import Model
from train.ops.patches import build_pyramid, sample_patches
from train.ops.selection import select_keypoints
from train.reference import Reference

VIEW_PAIR_COUNT = 24
VIEW_SIZE = (240, 180)
KEYPOINTS_PER_VIEW = 96
AUGMENTATION = AugmentationConfig(
    max_rotation_degrees=5, log_zoom_std=0.2, occlusion_probability=0, cross_spectral_probability=0.1
)


@torch.no_grad()
def generate_calibration_data(model: Model) -> list[FeedDict]:
    """Generate the inputs of each network. The result is deterministic.

    Args:
        model: A model in evaluation mode.

    Returns:
        For each pair of views, the networks' inputs by name, and "positive_patches": the points of "patches" in the
        other view.

    Raises:
        ModelError: the detector finds no keypoints.
    """
    rng = np.random.default_rng(0)
    config = model.config
    reference = Reference.from_model(model)
    photos = PhotoCollection([samples.LEFT, samples.RIGHT])
    feeds = []
    for _ in range(VIEW_PAIR_COUNT):
        pair = sample_synthetic_pair(rng, photos, VIEW_SIZE, AUGMENTATION)
        image0 = torch.from_numpy(pair.image0)
        image1 = torch.from_numpy(pair.image1)
        levels = build_pyramid(image0, config.pattern)
        detections = select_keypoints(reference.detect(levels), config.selection, 3 * KEYPOINTS_PER_VIEW)
        warped_points, is_visible = pair.warp_points(detections.points.numpy())
        indices = rng.permutation(np.flatnonzero(is_visible))[:KEYPOINTS_PER_VIEW].tolist()
        if len(indices) < 2:  # `torch.export` takes a batch of one row for a fixed size
            continue
        points0 = detections.points[indices]
        points1 = torch.from_numpy(warped_points[indices])
        scales = detections.scales[indices]
        angles = detections.angles[indices]
        positive_levels = build_pyramid(image1, config.pattern)
        feed = {
            "frame": levels[0][None, None],
            "patches": sample_patches(levels, config.pattern, points0, scales, angles),
            "positive_patches": sample_patches(positive_levels, config.pattern, points1, scales, angles),
        }
        if pattern := config.verifier_pattern:
            points1[::2] = points1[::2].roll(1, 0)  # half of the pairs do not match
            feed["first"] = sample_patches(build_pyramid(image0, pattern), pattern, points0, scales, angles)
            feed["second"] = sample_patches(build_pyramid(image1, pattern), pattern, points1, scales, angles)
        feeds.append({name: tensor.numpy() for name, tensor in feed.items()})
    if not feeds:
        raise ModelError("the model detects no keypoints in the sample images, so it cannot be calibrated")
    return feeds


@torch.no_grad()
def fit_orientation_weights(model: Model, feeds: Sequence[FeedDict]) -> np.ndarray:
    """Find the combination of the channels' first harmonics whose phase is the most repeatable between views.

    Args:
        model: A model in evaluation mode.
        feeds: The result of `generate_calibration_data`.

    Returns:
        The complex weights for `normalize_orientation`, one per channel. They are empty if the model has one sector.
    """
    if model.config.sector_count == 1:
        return np.empty(0, complex)

    def compute_first_harmonics(input_name: str) -> np.ndarray:
        descriptors = model.descriptor(torch.from_numpy(np.concatenate([feed[input_name] for feed in feeds])))[0]
        return compute_sector_fft(descriptors.numpy(), model.config.sector_count)[:, 1].astype(complex)

    harmonics0 = compute_first_harmonics("patches")
    harmonics1 = compute_first_harmonics("positive_patches")
    sums = harmonics0 + harmonics1
    differences = harmonics0 - harmonics1
    signal_covariance = sums.conj().T @ sums
    noise_covariance = differences.conj().T @ differences + 1e-6 * np.eye(differences.shape[1])
    eigenvalues, eigenvectors = np.linalg.eig(np.linalg.solve(noise_covariance, signal_covariance))
    return eigenvectors[:, eigenvalues.real.argmax()]
