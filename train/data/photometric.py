"""Photometric augmentation: spectral response, illumination, blur, noise and compression."""

import cv2
import numpy as np
from numpy.random import Generator


def generate_smooth_noise(rng: Generator, shape: tuple[int, ...], cell_count: int) -> np.ndarray:
    """Interpolate a grid of Gaussian noise.

    Args:
        rng: The random source.
        shape: Starts with the (H, W) of the result.
        cell_count: The number of grid cells along each axis.

    Returns:
        (H, W) float32 of about unit variance.
    """
    grid = rng.standard_normal((cell_count + 1, cell_count + 1), np.float32)
    return cv2.resize(grid, (shape[1], shape[0]), interpolation=cv2.INTER_CUBIC)


def apply_photometric_augmentation(rng: Generator, bgr: np.ndarray, shadow_probability: float) -> np.ndarray:
    """Simulate a random monochrome camera under random illumination.

    Args:
        rng: The random source.
        bgr: (H, W, 3) uint8.
        shadow_probability: That the view has cast shadows.

    Returns:
        (H, W) uint8.
    """
    image = _apply_spectral_response(rng, bgr)
    image = _apply_illumination(rng, image, shadow_probability)
    image = _apply_blur(rng, image)
    return _apply_sensor_noise(rng, image)


def simulate_spectral_band(rng: Generator, bgr: np.ndarray) -> np.ndarray:
    """Map colors to intensities by a random non-monotonic function, so that some edges reverse or vanish.

    Args:
        rng: The random source.
        bgr: (H, W, 3) uint8.

    Returns:
        (H, W, 3) uint8 with equal channels.
    """
    blurred = cv2.GaussianBlur(bgr, (0, 0), rng.uniform(0.5, 1.5)).astype(np.float32) / 255
    projections = cv2.transform(blurred, rng.normal(0, 1.5, (3, 3)) + rng.normal(0, 1, (3, 1)))
    phases = 0.7 * generate_smooth_noise(rng, bgr.shape, int(rng.integers(2, 8)))[..., None] + rng.uniform(0, 7, 3)
    band = cv2.transform(np.sin(projections + phases.astype(np.float32)), np.ones((1, 3)))
    return cv2.cvtColor(cv2.normalize(band, band, 10, 245, cv2.NORM_MINMAX), cv2.COLOR_GRAY2BGR)


def _apply_spectral_response(rng: Generator, bgr: np.ndarray) -> np.ndarray:
    """Return intensities in (0, 1] under random channel weights."""
    weights = rng.dirichlet([1.0, 2.0, 1.5])
    if rng.random() < 0.25:  # negative weights change the brightness order of colors, as in near-infrared
        perturbation = rng.normal(0, 0.8, 3)
        weights += perturbation - perturbation.mean()
    return cv2.transform(bgr.astype(np.float32), weights[None] / 255).clip(1e-3, 1)


def _apply_illumination(rng: Generator, image: np.ndarray, shadow_probability: float) -> np.ndarray:
    log_gain = rng.uniform(0, 0.4) * generate_smooth_noise(rng, image.shape, int(rng.integers(1, 8)))
    if rng.random() < shadow_probability:
        shadow_field = generate_smooth_noise(rng, image.shape, int(rng.integers(3, 16))) - rng.uniform(0, 1)
        log_gain -= rng.uniform(0.2, 1.2) * (shadow_field * rng.uniform(3, 30)).clip(0, 1)
    if rng.random() < 0.25:  # underexposure or overexposure
        log_gain += rng.uniform(-2.5, 1.2)
    gamma = float(np.exp(rng.normal(0, 0.3)))
    return np.exp(np.log(image) * gamma + log_gain).clip(0, 1)


def _apply_blur(rng: Generator, image: np.ndarray) -> np.ndarray:
    selector = rng.random()
    if selector < 0.3:  # defocus
        return cv2.GaussianBlur(image, (0, 0), 0.4 + min(rng.exponential(0.6), 3))
    if selector < 0.4:  # motion blur
        kernel = np.zeros((9, 9), np.float32)
        half_motion = rng.integers(-4, 5, 2)
        cv2.line(kernel, (4 - half_motion).tolist(), (4 + half_motion).tolist(), 1.0)
        return cv2.filter2D(image, -1, kernel / kernel.sum())
    if selector < 0.6:  # unsharp masking
        return image + rng.uniform(0.3, 1.5) * (image - cv2.GaussianBlur(image, (5, 5), 1.0))
    return image


def _apply_sensor_noise(rng: Generator, image: np.ndarray) -> np.ndarray:
    """Add noise, quantize to uint8, and sometimes apply JPEG compression."""
    noise = (rng.random(image.shape, np.float32) - 0.5) * (3.5 * min(rng.exponential(1.5), 8))
    gray = (image * 255 + noise + 0.5).clip(0, 255).astype(np.uint8)
    if rng.random() < 0.15:
        jpeg = cv2.imencode(".jpg", gray, [cv2.IMWRITE_JPEG_QUALITY, int(rng.integers(10, 70))])[1]
        return np.asarray(cv2.imdecode(jpeg, cv2.IMREAD_GRAYSCALE))
    return gray
