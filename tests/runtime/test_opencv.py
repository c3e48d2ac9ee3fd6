"""The replacements for ORB and `BFMatcher`."""

import cv2
import numpy as np
import pytest

from runtime import InputError
from runtime.evaluation.metrics import is_correct
from runtime.opencv import DescriptorMatcher, Detector
from tests.helpers.images import load_small_pair, rotate_image


def count_correct_matches(detector, match, photo, degrees):
    rotated, homography = rotate_image(photo, degrees, 0.9)
    keypoints0, descriptors0 = detector.detectAndCompute(photo, None)
    keypoints1, descriptors1 = detector.detectAndCompute(rotated, None)
    matches = match(descriptors0, descriptors1)
    points = np.array([(keypoints0[match.queryIdx].pt, keypoints1[match.trainIdx].pt) for match in matches])
    return is_correct(points[:, 0], points[:, 1], homography).sum()


@pytest.mark.parametrize("degrees", [0, 67, 180])
def test_each_matcher_handles_rotation(photo, degrees):
    matcher = DescriptorMatcher()

    def match_with_ratio_test(descriptors0, descriptors1):
        rows = matcher.knnMatch(descriptors0, descriptors1, k=2)
        return [best for best, second in rows if best.distance < 0.9 * second.distance]

    brute_force_matcher = cv2.BFMatcher(cv2.NORM_L2, crossCheck=True)
    assert count_correct_matches(Detector(), matcher.match, photo, degrees) > 600
    assert count_correct_matches(Detector(), match_with_ratio_test, photo, degrees) > 600
    assert count_correct_matches(Detector(canonical=True), brute_force_matcher.match, photo, degrees) > 550


def test_every_model_matches_with_descriptors_alone(model):
    detector = Detector(model, max_keypoints=200)
    (_, descriptors0), (_, descriptors1) = map(detector.detectAndCompute, load_small_pair())
    matches = DescriptorMatcher(model, verify=False).match(descriptors0, descriptors1, None)
    best = min(matches, key=lambda match: match.distance)
    expected_distance = np.linalg.norm(descriptors0[best.queryIdx] - descriptors1[best.trainIdx])
    assert best.distance == pytest.approx(expected_distance, abs=1e-3)


@pytest.mark.parametrize("canonical", [False, True])
def test_compute_of_detect_equals_detect_and_compute(model, canonical):
    detector = Detector(model, max_keypoints=200, canonical=canonical)
    image = load_small_pair()[0]
    expected_keypoints, expected_descriptors = detector.detectAndCompute(image, None)
    keypoints, descriptors = detector.compute(image, detector.detect(image, None))
    assert [(point.pt, point.size, point.octave) for point in keypoints] == [
        (point.pt, point.size, point.octave) for point in expected_keypoints
    ]
    assert np.mean((descriptors * expected_descriptors).sum(1) > 0.9) > (0.8 if canonical else 0.95)


def test_compute_removes_keypoints_outside_the_image(photo):
    keypoints = [cv2.KeyPoint(x, 100, 31) for x in (-20, 300, 700)]
    kept, descriptors = Detector().compute(photo, keypoints)
    assert kept == (keypoints[1],)
    assert descriptors.shape == (1, 128)
    assert Detector().compute(photo, keypoints[:1]) == ((), None)


def test_orb_keypoint_count_arguments(photo):
    for detector in Detector(200), Detector(nfeatures=200), Detector("fast", "cpu", 200):
        assert len(detector.detect(photo)) == 200
    with pytest.raises(InputError, match="more than once"):
        Detector(200, max_keypoints=300)


def test_mask_restricts_the_pairs(photo):
    descriptors = Detector(100).detectAndCompute(photo)[1]
    mask = np.ones((100, 100), np.uint8)
    mask[:50, :50] = 0
    matches = DescriptorMatcher().match(descriptors, descriptors, mask)
    assert [(match.queryIdx, match.trainIdx) for match in matches] == [(index, index) for index in range(50, 100)]
    with pytest.raises(InputError, match=r"mask must have shape \(100, 100\)"):
        DescriptorMatcher().match(descriptors, descriptors, mask[1:])


def test_empty_results_equal_those_of_opencv():
    assert Detector().detectAndCompute(np.zeros((99, 99), np.uint8), None) == ((), None)
    assert DescriptorMatcher().match(None, np.ones((3, 128), np.float32)) == ()


def test_binary_descriptors_are_rejected():
    with pytest.raises(InputError, match="uint8"):
        DescriptorMatcher().match(*np.zeros((2, 5, 32), np.uint8))
