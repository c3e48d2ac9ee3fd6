"""The epipolar constraint, on (M, 3) homogeneous points called rays."""

import cv2
import numpy as np

from runtime.core.geometry.transforms import to_unit_vectors

REFINEMENT_ITERATION_COUNT = 5


def compute_essential_matrix(rotation: np.ndarray, translation: np.ndarray) -> np.ndarray:
    """Return [translation]x @ rotation."""
    return np.cross(np.eye(3), translation) @ rotation


def compute_sampson_errors(matrix: np.ndarray, rays0: np.ndarray, rays1: np.ndarray) -> np.ndarray:
    """Return the Sampson distances of matches to an essential or fundamental `matrix`."""
    residuals, gradient_norms = _compute_residuals(matrix, rays0, rays1)
    return np.abs(residuals) / gradient_norms


def refine_pose(
    rotation: np.ndarray, translation: np.ndarray, rays0: np.ndarray, rays1: np.ndarray, loss_scale: float
) -> tuple[np.ndarray, np.ndarray]:
    """Minimize the Cauchy loss of the Sampson distances over a rotation and a unit translation, by Gauss-Newton."""
    for _ in range(REFINEMENT_ITERATION_COUNT):
        residuals, gradient_norms = _compute_residuals(compute_essential_matrix(rotation, translation), rays0, rays1)
        errors = residuals / gradient_norms
        rotated = rays0 @ rotation.T
        tangents = np.linalg.svd(translation[None])[2][1:]
        rotation_jacobian = np.cross(rotated, np.cross(rays1, translation))
        translation_jacobian = np.cross(rotated, rays1) @ tangents.T
        jacobian = np.hstack([rotation_jacobian, translation_jacobian]) / gradient_norms[:, None]
        weighted_jacobian = jacobian.T / (1 + np.square(errors / loss_scale))
        step = np.linalg.lstsq(weighted_jacobian @ jacobian, -weighted_jacobian @ errors, rcond=None)[0]
        rotation = cv2.Rodrigues(step[:3])[0] @ rotation
        translation = to_unit_vectors(translation + step[3:] @ tangents)
    return rotation, translation


def _compute_residuals(matrix: np.ndarray, rays0: np.ndarray, rays1: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each x1' `matrix` x0, and the norm of its gradient with respect to the two points."""
    lines1 = rays0 @ matrix.T
    lines0 = rays1 @ matrix
    gradient_norms = np.sqrt(np.square(lines0[:, :2]).sum(1) + np.square(lines1[:, :2]).sum(1))
    return (rays1 * lines1).sum(1), np.maximum(gradient_norms, 1e-12)
