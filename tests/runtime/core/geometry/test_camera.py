import numpy as np
import pytest
from hypothesis import given

from runtime import Camera, InputError, Matches
from tests.helpers.images import generators
from tests.helpers.scenes import FISHEYE, PINHOLE, WIDE_PINHOLE, K, project_with_opencv, sample_points


@pytest.mark.parametrize("camera", [PINHOLE, WIDE_PINHOLE, FISHEYE])
@given(rng=generators)
def test_undistortion_inverts_the_projection_of_opencv(camera, rng):
    points = sample_points(rng, 20, max_tangent=2 if camera is FISHEYE else 0.6)
    pixels = camera.project_points(points)
    np.testing.assert_allclose(pixels, project_with_opencv(camera, points, np.eye(4)), atol=1e-6)
    np.testing.assert_allclose(camera.undistort_points(pixels), points[:, :2] / points[:, 2:], atol=1e-4)


def test_points_outside_the_view_give_nan():
    assert np.isnan(FISHEYE.undistort_points([[320 + 250 * 1.7, 240]])).all()
    assert np.isnan(FISHEYE.project_points([[0, 0, -1]])).all()


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        ((K.T,), "K must be"),
        ((K, [0] * 5, "fisheye"), "must have 4 coefficients"),
        ((K, None, "omni"), "model must be"),
    ],
)
def test_invalid_camera_is_rejected(arguments, expected_message):
    with pytest.raises(InputError, match=expected_message):
        Camera(*arguments)


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        ({"K0": K.T}, "K0 must be"),
        ({"distortion1": [1, 2]}, "distortion1 .* 4, 5, 8"),
        ({"K1": FISHEYE, "distortion1": [0] * 4}, "distortion1 must be None"),
        ({"threshold": 0}, "threshold"),
    ],
)
def test_pose_error_names_the_invalid_argument(arguments, expected_message):
    with pytest.raises(InputError, match=expected_message):
        Matches.empty().pose(**{"K0": K, "K1": K} | arguments)
