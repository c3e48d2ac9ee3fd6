"""Synthetic correspondences with known geometry."""

import cv2
import numpy as np

from runtime import Camera, Matches

K = np.array([[500.0, 0, 320], [0, 510, 240], [0, 0, 1]])
PINHOLE = Camera(K)
WIDE_PINHOLE = Camera(K, [-0.3, 0.08, 0.001, -0.002, 0])
FISHEYE = Camera([[250, 0, 320], [0, 250, 240], [0, 0, 1]], [0.02, -0.01, 0.003, -0.001], model="fisheye")


def create_matches(points0, points1):
    count = len(points0)
    return Matches(np.float32(points0), np.float32(points1), np.c_[:count, :count], np.ones(count, np.float32))


def sample_points(rng, count=200, max_tangent=0.6):
    """Return points at depths from 4 to 12 in the view of a camera at the origin."""
    rays = np.c_[rng.uniform(-max_tangent, max_tangent, (count, 2)), np.ones(count)]
    return rays * rng.uniform(4, 12, (count, 1))


def sample_transform(rng, baseline=1.0):
    """Return a 4x4 rigid transform with a rotation of a few degrees and a translation of length `baseline`."""
    direction = rng.normal(size=3)
    transform = np.eye(4)
    transform[:3, :3] = cv2.Rodrigues(rng.normal(0, 0.05, 3))[0]
    transform[:3, 3] = baseline * direction / np.linalg.norm(direction)
    return transform


def project_with_opencv(camera, points, transform):
    arguments = (cv2.Rodrigues(transform[:3, :3])[0], transform[:3, 3].copy(), camera.K, camera.distortion)
    project = cv2.fisheye.projectPoints if camera.model == "fisheye" else cv2.projectPoints
    return project(points[:, None], *arguments)[0][:, 0]


def observe_points(rng, points, T_0to1, camera=PINHOLE, noise_px=0.0, outlier_count=40):
    """Return the matches of `points` between two views. The first `outlier_count` are random."""
    points0, points1 = (
        project_with_opencv(camera, points, transform) + rng.normal(0, noise_px, (len(points), 2))
        for transform in (np.eye(4), T_0to1)
    )
    points1[:outlier_count] = rng.uniform(0, 480, (outlier_count, 2))
    return create_matches(points0, points1)
