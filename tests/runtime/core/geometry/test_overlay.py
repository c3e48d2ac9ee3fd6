"""Overlays that both images share decide no model."""

import cv2
import numpy as np
import pytest

from runtime import Features
from runtime.evaluation.metrics import compute_corner_error
from tests.helpers.images import add_noise, load_scenes, rotate_image
from tests.helpers.scenes import K


def draw_banner(image, second):
    image = cv2.rectangle(image.copy(), (0, 0), (400, 30), 0, -1)
    return cv2.putText(image, f"2026-03-14 09:26:{second:02d} CAM 01", (8, 22), cv2.FONT_HERSHEY_SIMPLEX, 0.7, 255, 2)


def draw_two_text_lines(image, second):
    image = image.copy()
    for y, text in (24, f"09:26:{second:02d} Front gate north"), (468, f"{second * 7} km/h 48.1374N 11.5755E REC"):
        cv2.putText(image, text, (8, y), cv2.FONT_HERSHEY_SIMPLEX, 0.8, 255, 2)
    return image


def draw_logo(image, second):
    image = image.copy()
    image[380:470, 520:630] = load_scenes((110, 90))[1]
    return image


def draw_hood(image, second):
    return np.vstack([image[:380], add_noise(load_scenes()[0][300:200:-1], seed=second)])


def draw_circular_border(image, second):
    return image * cv2.circle(np.zeros_like(image), (320, 240), 250, 1, -1)


OVERLAYS = [draw_banner, draw_two_text_lines, draw_logo, draw_hood, draw_circular_border]


@pytest.mark.parametrize("draw_overlay", [lambda image, second: image, *OVERLAYS])
def test_unrelated_images_support_no_model(matcher, draw_overlay, tmp_path):
    scenes = load_scenes()[2:]
    for index, scene in enumerate(scenes):
        features0 = matcher.extract(draw_overlay(scene, 1))
        features0.save(tmp_path / "features.npz")
        for source in features0, Features.load(tmp_path / "features.npz"):
            matches = matcher.match(source, draw_overlay(scenes[index - 1], 2))
            assert matches.homography() is matches.fundamental() is matches.pose(K, K) is None


@pytest.mark.parametrize(
    ("draw_overlay", "degrees"),
    [*((draw, 2) for draw in OVERLAYS), (draw_banner, 90), (draw_hood, 90), (draw_circular_border, 90)],
)
def test_overlay_does_not_change_the_motion_of_a_scene(matcher, draw_overlay, degrees):
    scene = load_scenes()[4]  # it has little texture, so the overlay takes many keypoints
    warped, homography = rotate_image(scene, degrees, 1.1)
    matches = matcher.match(draw_overlay(scene, 1), draw_overlay(warped, 2))
    fit = matches.homography()
    assert compute_corner_error(fit, homography, scene.shape) < 2
    assert not (fit.inliers & matches.is_overlay).any()


@pytest.mark.parametrize("draw_overlay", OVERLAYS)
def test_fixed_camera_registers(matcher, draw_overlay):
    scene = load_scenes()[1]
    night = add_noise(40 * (scene / 255) ** 2)
    matches = matcher.match(draw_overlay(scene, 1), draw_overlay(night, 2))
    assert not matches.is_overlay.any()
    assert compute_corner_error(matches.homography(), np.eye(3), scene.shape) < 3


def test_banner_on_blank_frames_supports_no_model(matcher):
    blank = np.full((480, 640), 90, np.uint8)
    matches = matcher.match(draw_banner(blank, 1), draw_banner(blank, 2))
    assert len(matches) > 50
    assert matches.is_overlay.all()
    assert matches.homography() is None
