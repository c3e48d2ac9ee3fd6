"""Two views of one scene with known correspondence, synthesized from one photo or cropped from a real pair."""

from dataclasses import dataclass

import cv2
import numpy as np
from numpy.random import Generator

from runtime.core.geometry import warp_points
from runtime.evaluation.datasets import PlanarPair
from train.data.photometric import apply_photometric_augmentation, generate_smooth_noise, simulate_spectral_band
from train.data.photos import PhotoCollection, load_photo

MAX_PAIR_SIDE_PX = 1024
MIN_VISIBLE_BORDER_PX = 2


@dataclass(frozen=True)
class AugmentationConfig:
    """The distribution of the differences between two views.

    Attributes:
        max_rotation_degrees: The rotation is uniform up to this, in either direction.
        log_zoom_std: The standard deviation of the logarithm of the zoom.
        log_anisotropy_std: The standard deviation of the logarithm of the aspect ratio.
        occlusion_probability: That a foreground layer moves relative to the background.
        cross_spectral_probability: That view 1 is in a simulated spectral band.
        full_rotation_probability: That the rotation is uniform over 360 degrees instead.
        max_log_magnification: The upper bound of the logarithm of the scale from the source image to both views.
        shadow_probability: That a view has cast shadows of its own.
        unaugmented_probability: That a real pair gets neither an added homography nor photometric augmentation.
    """

    max_rotation_degrees: float = 24.0
    log_zoom_std: float = 0.3
    log_anisotropy_std: float = 0.33
    occlusion_probability: float = 0.6
    cross_spectral_probability: float = 0.0
    full_rotation_probability: float = 0.0
    max_log_magnification: float = 0.1
    shadow_probability: float = 0.35
    unaugmented_probability: float = 0.0


@dataclass(frozen=True)
class Foreground:
    """A layer in front of the scene.

    Attributes:
        masks: For each view, (H, W) uint8, nonzero on the layer.
        homography: The layer's motion from view 0 to view 1.
    """

    masks: tuple[np.ndarray, np.ndarray]
    homography: np.ndarray


@dataclass(frozen=True)
class ViewPair:
    """Two views and the map between them.

    Attributes:
        image0: (H, W) uint8.
        image1: (H, W) uint8.
        homography: The background's motion from view 0 to view 1.
        foreground: The occluding layer, if any.
    """

    image0: np.ndarray
    image1: np.ndarray
    homography: np.ndarray
    foreground: Foreground | None = None

    def warp_points(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Project points of view 0 into view 1.

        Args:
            points: (N, 2).

        Returns:
            The (N, 2) positions, and (N,) bool, True where the point is inside view 1 and not occluded.
        """
        warped_points = warp_points(points, self.homography)
        is_unoccluded = np.ones(len(points), bool)
        if self.foreground:
            is_foreground = _sample_mask(self.foreground.masks[0], points)
            warped_points[is_foreground] = warp_points(points[is_foreground], self.foreground.homography)
            is_unoccluded = is_foreground | ~_sample_mask(self.foreground.masks[1], warped_points)
        upper_bounds = np.array(self.image1.shape[::-1]) - 1 - MIN_VISIBLE_BORDER_PX
        is_inside = ((warped_points >= MIN_VISIBLE_BORDER_PX) & (warped_points <= upper_bounds)).all(1)
        return warped_points, is_unoccluded & is_inside

    def compute_jacobians(self, points: np.ndarray) -> np.ndarray:
        """Return the (N, 2, 2) Jacobians of `homography` at the (N, 2) `points` of view 0."""
        origins = warp_points(points, self.homography)
        return np.stack([warp_points(points + step, self.homography) - origins for step in np.eye(2)], 2)


def sample_synthetic_pair(
    rng: Generator, photos: PhotoCollection, size: tuple[int, int], augmentation: AugmentationConfig
) -> ViewPair:
    """Synthesize two views of a random photo, each with its own photometric augmentation.

    Args:
        rng: The random source.
        photos: The source of the background and the foreground.
        size: The (width, height) of each view.
        augmentation: The distribution of the differences between the views.

    Returns:
        The views.
    """

    def render_views(motion: np.ndarray) -> list[np.ndarray]:
        photo = photos.sample_photo(rng)
        crop = _sample_crop(rng, photo, motion, size, augmentation)
        return [_warp_image(photo, crop, size), _warp_image(photo, motion @ crop, size)]

    homography = _sample_homography(rng, size, augmentation)
    views = render_views(homography)
    foreground = None
    if rng.random() < augmentation.occlusion_probability:
        foreground_homography = _get_translation_matrix(rng.normal(0, 9, 2)) @ homography
        field = generate_smooth_noise(rng, size[::-1], int(rng.integers(2, 7)))
        mask0 = (field > rng.uniform(0.2, 1)).view(np.uint8)
        mask1 = cv2.warpPerspective(mask0, foreground_homography, size, flags=cv2.INTER_NEAREST)
        foreground = Foreground((mask0, mask1), foreground_homography)
        layers = render_views(foreground_homography)
        views = [cv2.copyTo(*arguments) for arguments in zip(layers, foreground.masks, views, strict=True)]
    if rng.random() < augmentation.cross_spectral_probability:
        views[1] = simulate_spectral_band(rng, views[1])
    image0 = apply_photometric_augmentation(rng, views[0], augmentation.shadow_probability)
    image1 = apply_photometric_augmentation(rng, views[1], augmentation.shadow_probability)
    return ViewPair(image0, image1, homography, foreground)


def sample_real_pair(
    rng: Generator, pair: PlanarPair, size: tuple[int, int], augmentation: AugmentationConfig
) -> ViewPair:
    """Crop corresponding views from two real images, and add a random homography between them.

    Args:
        rng: The random source.
        pair: The images and their homography.
        size: The (width, height) of each view.
        augmentation: The distribution of the added homography.

    Returns:
        The views.
    """
    photo0, resize0 = load_photo(pair.path0, MAX_PAIR_SIDE_PX)
    photo1, resize1 = load_photo(pair.path1, MAX_PAIR_SIDE_PX)
    ground_truth = resize1 @ (np.eye(3) if pair.homography is None else pair.homography) @ np.linalg.inv(resize0)
    is_unaugmented = augmentation.unaugmented_probability and rng.random() < augmentation.unaugmented_probability
    perturbation = np.eye(3) if is_unaugmented else _sample_homography(rng, size, augmentation)
    crop0 = _sample_crop(rng, photo0, perturbation, size, augmentation)
    center = warp_points(np.array([size]) / 2, np.linalg.inv(crop0))
    crop1 = perturbation @ crop0 @ _get_translation_matrix((center - warp_points(center, ground_truth))[0])
    image0, image1 = (
        cv2.cvtColor(view, cv2.COLOR_BGR2GRAY)
        if is_unaugmented
        else apply_photometric_augmentation(rng, view, augmentation.shadow_probability)
        for view in (_warp_image(photo0, crop0, size), _warp_image(photo1, crop1, size))
    )
    return ViewPair(image0, image1, crop1 @ ground_truth @ np.linalg.inv(crop0))


def _sample_homography(rng: Generator, size: tuple[int, int], augmentation: AugmentationConfig) -> np.ndarray:
    """Return a change of viewpoint about the center of a view."""
    max_rotation_degrees = augmentation.max_rotation_degrees
    if augmentation.full_rotation_probability and rng.random() < augmentation.full_rotation_probability:
        max_rotation_degrees = 180
    strength = rng.uniform(0.2, 1.2)
    deviations = strength * np.array([augmentation.log_zoom_std, augmentation.log_anisotropy_std / 2])
    zoom, stretch = np.exp(rng.normal(0, deviations).clip(-0.9, 0.9))
    stretch_axes = _get_rotation_matrix(rng.uniform(0, 180))
    rotation = _get_rotation_matrix(rng.uniform(-1, 1) * max_rotation_degrees)
    homography = rotation @ stretch_axes @ np.diag([zoom * stretch, zoom / stretch, 1]) @ stretch_axes.T
    homography[2, :2] = rng.normal(0, 0.12 * strength, 2).clip(-0.3, 0.3) / max(size)
    center = np.array(size) / 2
    shifted_center = center + rng.normal(0, 0.03, 2) * size
    return _get_translation_matrix(shifted_center) @ homography @ _get_translation_matrix(-center)


def _sample_crop(
    rng: Generator, photo: np.ndarray, homography: np.ndarray, size: tuple[int, int], augmentation: AugmentationConfig
) -> np.ndarray:
    """Return a homography from `photo` to view 0, scaled so that the two views split the zoom of `homography`."""
    magnification = np.exp(rng.uniform(-0.45, augmentation.max_log_magnification))
    scale = magnification / abs(np.linalg.det(homography[:2, :2])) ** 0.25
    photo_size = np.array(photo.shape[1::-1])
    center_range = np.maximum(photo_size - np.array(size) / scale, 0)
    center = photo_size / 2 + rng.uniform(-0.5, 0.5, 2) * center_range
    similarity = _get_rotation_matrix(rng.normal(0, 8)) @ np.diag([scale * rng.choice([-1, 1]), scale, 1])
    return _get_translation_matrix(np.array(size) / 2) @ similarity @ _get_translation_matrix(-center)


def _warp_image(image: np.ndarray, homography: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    return cv2.warpPerspective(image, homography, size, borderMode=cv2.BORDER_REPLICATE)


def _get_rotation_matrix(degrees: float) -> np.ndarray:
    return np.vstack([cv2.getRotationMatrix2D((0, 0), degrees, 1), [0, 0, 1]])


def _get_translation_matrix(translation: np.ndarray) -> np.ndarray:
    return np.array([[1, 0, translation[0]], [0, 1, translation[1]], [0, 0, 1]])


def _sample_mask(mask: np.ndarray, points: np.ndarray) -> np.ndarray:
    x, y = points.round().clip(0, np.array(mask.shape[::-1]) - 1).astype(int).T
    return mask[y, x] > 0
