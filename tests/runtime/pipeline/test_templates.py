"""A crop or a template is found in its source image."""

import numpy as np
import pytest
import skimage.data

from runtime.evaluation.metrics import compute_corner_error
from tests.helpers.images import add_noise, load_scenes


def get_translation(x, y):
    return np.array([[1, 0, x], [0, 1, y], [0, 0, 1.0]])


@pytest.mark.parametrize(("x", "y"), [(1000, 100), (300, 900), (2900, 1000)])
def test_crop_of_an_image_that_max_side_downscales(matcher, x, y):
    scenes = load_scenes((1280, 853))
    mosaic = np.block([scenes[:3], scenes[3:6]])
    crop = add_noise(mosaic[y : y + 400, x : x + 500])
    assert compute_corner_error(matcher.match(crop, mosaic).homography(), get_translation(x, y), crop.shape) < 2
    fit = matcher.match(mosaic, crop).homography()
    np.testing.assert_allclose(fit.matrix @ [x + 250, y + 200, 1] / (fit.matrix[2] @ [x, y, 1]), [250, 200, 1], atol=3)


@pytest.mark.parametrize(("x", "y"), [(60, 60), (450, 300), (800, 560)])
def test_small_template_given_as_features(matcher, x, y):
    scene = load_scenes((1024, 768))[0]
    template = matcher.extract(add_noise(scene[y : y + 128, x : x + 128]))
    assert compute_corner_error(matcher.match(template, scene).homography(), get_translation(x, y), (128, 128)) < 3


def test_template_is_not_found_in_another_scene(matcher):
    template = load_scenes()[0][200:328, 300:428]
    assert all(matcher.match(template, scene).homography() is None for scene in load_scenes()[1:])


def test_low_contrast_crop_beside_high_contrast_regions(matcher):
    scenes = load_scenes((800, 600))
    mosaic = np.hstack([scenes[0] // 6 + 100, scenes[1], skimage.data.gravel()[:300, :400].repeat(2, 0).repeat(2, 1)])
    crop = mosaic[100:500, 200:700]
    assert compute_corner_error(matcher.match(crop, mosaic).homography(), get_translation(200, 100), crop.shape) < 1
