"""The scales and angles of the pretrained `rfnet` follow a warp of the image."""

import numpy as np
import pytest

from runtime.core.geometry import warp_points
from tests.helpers.images import get_matcher, load_scenes, rotate_image

MAX_DISTANCE_PX = 2


def measure_changes(degrees, zoom):
    """Return the scale ratios and the angle changes in degrees, at the keypoints that each warped scene repeats."""
    matcher = get_matcher("rfnet", 300)
    ratios = []
    changes = []
    for scene in load_scenes((480, 360))[:5]:
        warped, homography = rotate_image(scene, -degrees, zoom)
        features0, features1 = matcher.extract_batch([scene, warped])
        offsets = warp_points(features0.keypoints, homography)[:, None] - features1.keypoints
        rows, columns = np.nonzero(np.linalg.norm(offsets, axis=2) < MAX_DISTANCE_PX)
        assert len(rows) > 50
        ratios += list(features1.sizes[columns] / features0.sizes[rows])
        changes += list(np.degrees(features1.angles[columns] - features0.angles[rows]))
    return np.array(ratios), (np.array(changes) + 180) % 360 - 180


def test_scale_follows_zoom():
    ratios, _ = measure_changes(0, 1.5)
    assert 1.3 <= np.median(ratios) <= 1.7


@pytest.mark.parametrize("degrees", [20, 60])
def test_angle_follows_rotation(degrees):
    _, changes = measure_changes(degrees, 1)
    assert np.median(changes) == pytest.approx(degrees, abs=10)
