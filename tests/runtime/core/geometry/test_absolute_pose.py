import numpy as np
import pytest
from hypothesis import given

from runtime import InputError, estimate_absolute_pose
from tests.helpers.images import generators
from tests.helpers.scenes import FISHEYE, PINHOLE, WIDE_PINHOLE, K, observe_points, sample_points, sample_transform


@pytest.mark.parametrize("camera", [PINHOLE, WIDE_PINHOLE, FISHEYE])
@pytest.mark.parametrize("is_planar", [False, True])
@given(rng=generators)
def test_recovers_the_pose_far_from_the_origin(camera, is_planar, rng):
    points = sample_points(rng, max_tangent=1.5 if camera is FISHEYE else 0.5)
    if is_planar:
        points *= 6 / points[:, 2:]
    transform = sample_transform(rng)
    pixels = observe_points(rng, points, transform, camera, noise_px=0.3, outlier_count=80).points1
    origin = np.array([5e5, 4e6, 100])
    pose = estimate_absolute_pose(pixels, points + origin, camera)
    np.testing.assert_allclose(pose.rotation, transform[:3, :3], atol=0.01)
    expected_center = origin - transform[:3, :3].T @ transform[:3, 3]
    np.testing.assert_allclose(-pose.rotation.T @ pose.translation, expected_center, atol=0.06, rtol=0)
    assert pose.inliers[80:].mean() > 0.95
    assert pose.inliers[:80].sum() < 3


def test_eight_exact_points_suffice():
    points = sample_points(np.random.default_rng(0), 8)
    pose = estimate_absolute_pose(PINHOLE.project_points(points), points, K)
    np.testing.assert_allclose(pose.translation, 0, atol=1e-3)


@pytest.mark.parametrize("count", [4, 12, 300])
def test_random_correspondences_give_none(count):
    rng = np.random.default_rng(count)
    assert estimate_absolute_pose(rng.uniform(0, 480, (count, 2)), sample_points(rng, count), K) is None


@pytest.mark.parametrize("direction", [(0, 0, 0), (1, 0.5, 0.2)])
def test_coincident_or_collinear_points_give_none(direction):
    points = np.array([0, 0, 6]) + np.linspace(-2, 2, 30)[:, None] * direction
    assert estimate_absolute_pose(PINHOLE.project_points(points), points, K) is None


@pytest.mark.parametrize(("counts", "expected_message"), [((3, 3), "at least 4 points, got 3"), ((9, 8), r"\(9, 3\)")])
def test_invalid_points_are_rejected(counts, expected_message):
    with pytest.raises(InputError, match=expected_message):
        estimate_absolute_pose(np.ones((counts[0], 2)), np.ones((counts[1], 3)), K)
