"""`CpuBackend` as a whole: the chain of its stages, sensor noise, forks and memory."""

import subprocess
import sys
import textwrap
import tracemalloc

import cv2
import numpy as np
import pytest
import torch

from runtime import Matcher
from runtime.backends.cpu.backend import CpuBackend
from runtime.bundle import Bundle
from runtime.core.frame import Frame
from runtime.core.keypoints import KeypointLimits
from runtime.core.profiling import StageTimer, ignore_stage
from runtime.core.tolerances import TOLERANCES
from runtime.evaluation.parity import compute_cosine_error, find_common_rows
from tests.helpers.images import assert_same_features, get_matcher, load_small_pair
from train.checkpoint import Checkpoint
from train.reference import Reference


def make_frame(gray, mask=None):
    return Frame(gray, "gray", mask, None, gray.shape)


@pytest.mark.parametrize(("precision", "cell_size"), [("int8", 0), ("int8", 40), ("fp32", 0)])
def test_extraction_equals_reference(model, precision, cell_size):
    gray = load_small_pair()[0]
    mask = np.indices(gray.shape).sum(0) % 23 > 3
    limits = KeypointLimits(100, cell_size)
    backend = CpuBackend(Bundle.open(model), precision, 2)
    [(keypoints, descriptors, _)] = backend.extract([make_frame(gray, mask)], [limits], ignore_stage)
    reference = Reference.from_model(Checkpoint.open(model).create_model().eval())
    with torch.no_grad():
        expected = reference.extract(torch.tensor(gray), limits.max_keypoints, torch.tensor(mask), cell_size)

    rows, expected_rows = find_common_rows(
        np.c_[keypoints.points, keypoints.scales], np.c_[expected.points, expected.scales]
    )
    assert len(rows) >= 0.97 * len(expected.points) > 30
    assert (
        compute_cosine_error(descriptors[rows], expected.descriptors.numpy()[expected_rows], 95)
        < TOLERANCES[precision].descriptors
    )
    assert mask[tuple(np.rint(keypoints.points).astype(int).T[::-1])].all()


def test_describe_uses_the_given_scales_and_angles(model):
    gray = load_small_pair()[0]
    rng = np.random.default_rng(0)
    points, scales, angles = (
        rng.uniform(*bounds).astype(np.float32) for bounds in [(20, 130, (9, 2)), (1, 3, 9), (-3, 3, 9)]
    )
    backend = CpuBackend(Bundle.open(model), None, 1)
    keypoints, descriptors, _ = backend.describe(make_frame(gray), points, scales, angles)
    np.testing.assert_array_equal(
        np.c_[keypoints.points, keypoints.scales, keypoints.angles], np.c_[points, scales, angles]
    )

    height = len(gray)
    rotated_points = np.c_[height - 1 - points[:, 1], points[:, 0]]
    rotated_frame = make_frame(cv2.rotate(gray, cv2.ROTATE_90_CLOCKWISE))
    rotated_descriptors = backend.describe(
        rotated_frame, rotated_points, scales, angles + np.float32(np.pi / 2)
    ).descriptors
    assert compute_cosine_error(rotated_descriptors, descriptors) < 0.05
    assert (
        compute_cosine_error(backend.describe(make_frame(gray), points, 2 * scales, angles).descriptors, descriptors, 0)
        > 0.05
    )


@pytest.mark.parametrize("spread", [False, True])
def test_result_depends_on_neither_threads_nor_stage_timing(photo, spread):
    expected = Matcher(backend="cpu", threads=1, spread=spread).extract(photo)
    matcher = Matcher(backend="cpu", threads=3, spread=spread)
    assert_same_features(matcher.extract(photo), expected)
    assert_same_features(matcher.extract(photo, record_stage=StageTimer()), expected)


@pytest.mark.parametrize(("mean", "sigma"), [(3, 0.5), (0, 2), (20, 6), (128, 3)])
@pytest.mark.parametrize("is_demosaiced", [False, True])
def test_sensor_noise_gives_few_keypoints(matcher, mean, sigma, is_demosaiced):
    gray = np.random.default_rng(0).normal(mean, sigma, (480, 640)).clip(0, 255).astype(np.uint8)
    assert len(matcher.extract(cv2.cvtColor(gray, cv2.COLOR_BayerRGGB2BGR) if is_demosaiced else gray)) < 50


def test_dark_noisy_scene_keeps_its_keypoints(matcher, photo):
    dark = (0.05 * photo + np.random.default_rng(0).normal(2, 1, photo.shape)).clip(0, 255).astype(np.uint8)
    assert len(matcher.extract(dark)) == 1024
    assert len(matcher.match(dark, photo)) > 300


def test_large_color_image_needs_no_copy():
    image = np.zeros((6000, 6000, 3), np.uint8)
    matcher = get_matcher()
    tracemalloc.start()
    matcher.extract(image)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < image.nbytes / 4


@pytest.mark.parametrize("precision", ["int8", "fp32"])
def test_forked_child_matches_while_another_thread_does(precision):
    program = f"""
        import os, signal, sys, threading
        import runtime
        from runtime import images, samples

        pair = [images.to_grey(path)[:200, :300] for path in (samples.LEFT, samples.RIGHT)]
        matcher = runtime.Matcher(backend="cpu", threads=2, precision="{precision}", max_keypoints=200)
        expected_count = len(matcher.match(*pair))
        is_done = threading.Event()

        def match_until_done():
            while not is_done.is_set():
                matcher.match(*pair)

        threading.Thread(target=match_until_done).start()
        statuses = []
        for _ in range(5):
            if (process_id := os.fork()) == 0:
                signal.alarm(60)
                sys.exit(len(matcher.match(*pair)) != expected_count)
            statuses.append(os.waitpid(process_id, 0)[1])
        is_done.set()
        sys.exit(any(statuses))
    """
    subprocess.run([sys.executable, "-W", "ignore", "-c", textwrap.dedent(program)], check=True, timeout=120)
