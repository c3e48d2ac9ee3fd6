"""`guess` and `radius`."""

import cv2
import numpy as np
import pytest
import skimage.data

from runtime import InputError
from tests.helpers.images import load_scenes


def test_guess_resolves_a_repeating_pattern(matcher, photo):
    tiles = np.tile(photo[200:264, 300:364], (6, 8))
    features0, features1 = matcher.extract_batch([tiles, np.roll(tiles, (3, 40), (0, 1))])
    matches = matcher.match(features0, features1, guess=features0.keypoints + np.array([38, 0]), radius=8)
    assert len(matches) > 500
    assert (np.abs(matches.points1 - matches.points0 - [40, 3]).max(1) < 1).mean() > 0.95
    np.testing.assert_allclose(matches.homography().matrix[:2, 2], [40, 3], atol=0.5)
    assert not len(matcher.match(features0, features1, guess=features0.keypoints + 5000, radius=8))


def test_radius_per_point_and_nan_guess(matcher, photo):
    features0, features1 = matcher.extract_batch([photo[:, 60:], photo[:, :-60]])
    is_wide = np.arange(len(features0)) % 2 == 0
    guess = np.where(is_wide[:, None], np.nan, features0.keypoints)
    for arguments in {"radius": np.where(is_wide, 70, 5)}, {"radius": 5, "guess": guess}:
        matches = matcher.match(features0, features1, **arguments)
        shifts = matches.points1[:, 0] - matches.points0[:, 0]
        is_wide_match = is_wide[matches.indices[:, 0]]
        assert np.count_nonzero(np.abs(shifts[is_wide_match] - 60) < 1) > 350
        assert (np.abs(shifts[~is_wide_match]) <= 5).all()


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        ({"guess": np.zeros((1024, 2))}, "guess requires radius"),
        ({"guess": np.zeros((1023, 2)), "radius": 5}, "1023 points"),
        ({"guess": np.full((1024, 2), np.inf), "radius": 5}, "guess must be finite"),
        ({"radius": [1, 2]}, r"shape \(1024,\)"),
        ({"radius": 0}, "radius must be positive"),
    ],
)
def test_invalid_window_is_rejected(matcher, photo, arguments, expected_message):
    with pytest.raises(InputError, match=expected_message):
        matcher.match(photo, photo, **arguments)


@pytest.mark.parametrize("shift", [48, 60, 100])
def test_motion_beyond_radius_gives_no_wrong_model(matcher, shift):
    bricks = cv2.resize(skimage.data.brick(), (800, 480))
    for scene in *load_scenes((800, 480)), bricks:
        fit = matcher.match(scene[:, shift : shift + 640], scene[:, :640], radius=40).homography()
        assert fit is None
