"""A `Matcher` on the GPU, against the PyTorch reference."""

import pickle
from concurrent.futures import ThreadPoolExecutor

import cv2
import numpy as np
import pytest
import torch

from export.kernel_benchmark import create_kernel_cases
from runtime import InputError, Matcher
from runtime.bundle import list_pretrained_models
from runtime.evaluation.parity import compare_features, compare_matches
from tests.helpers.images import assert_same_features, get_matcher, load_small_pair
from tests.runtime.backends.gpu.reference import extract_reference_features, load_reference
from tests.runtime.backends.gpu.runners import copy_to_device
from train.ops.patches import build_pyramid


def assert_parity(results):
    assert not [result for result in results if not result.passed]


@pytest.mark.parametrize("model", list_pretrained_models())
def test_real_pair_equals_reference(backend_name, model):
    matcher = Matcher(model, backend_name, 150)
    pair = load_small_pair()
    features = matcher.extract_batch(pair)  # a direct run, then a replayed graph
    expected_features = [extract_reference_features(model, image, 150) for image in pair]
    for actual, expected in zip(features, expected_features, strict=True):
        assert_parity(compare_features(model, actual, expected, matcher.precision))
    matches = matcher.match(*features)
    assert len(matches) > 30
    assert_parity([compare_matches(model, matches, load_reference(model).match(*expected_features), matcher.precision)])
    assert not len(matcher.extract(np.full((40, 40), 128, np.uint8)))


@pytest.mark.parametrize("model", ["fast", "rfnet"])
@torch.no_grad()
def test_maps_and_given_keypoints_equal_reference(backend_name, model):
    matcher = Matcher(model, backend_name, 32, precision="fp32")
    image = load_small_pair()[0][:60, :80]
    reference = load_reference(model)
    levels = build_pyramid(torch.tensor(image), reference.config.pattern)
    maps = matcher.compute_maps(image)
    expected_maps = reference.detect(levels)[0]
    assert [values is None for values in maps] == [values is None for values in expected_maps]
    np.testing.assert_allclose(maps.score, expected_maps.score, atol=0.01 * maps.score.max())

    points = np.float32([[0, 0], [20.3, 30.8], [79.4, 59.4]])
    pixels = tuple(np.rint(points).astype(int).T[::-1])
    detected = matcher.describe(image, points)
    np.testing.assert_array_equal(detected.scores, maps.score[pixels])
    np.testing.assert_array_equal(detected.sizes, 1 if maps.scale is None else maps.scale[pixels])
    np.testing.assert_array_equal(detected.angles, 0 if maps.orientation is None else maps.orientation[pixels])
    sizes = np.float32([1, 1.5, 2])
    angles = np.float32([0.5, -2, 3])
    expected = reference.describe(levels, reference.config.pattern, *map(torch.tensor, (points, sizes, angles)))[0]
    np.testing.assert_allclose(matcher.describe(image, points, sizes, angles).descriptors, expected, atol=2e-3)


def test_mask_and_spreading_equal_reference(stream):
    matcher = Matcher("fast", "cuda", 150, spread=True)
    assert (matcher.backend, matcher.precision) == ("cuda", "fp32")
    image = load_small_pair()[0]
    for mask in np.indices(image.shape).sum(0) % 30 < 20, None:
        expected = extract_reference_features("fast", image, 150, mask, cell_size=30)
        assert_parity(compare_features("fast", matcher.extract(image, mask), expected, "fp32"))


def test_keypoint_count_may_exceed_tensorrt_top_k_limit(backend_name):
    blocks = np.random.default_rng(0).integers(0, 256, (110, 150), np.uint8)
    image = cv2.resize(blocks, None, fx=4, fy=4, interpolation=cv2.INTER_LINEAR)
    actual = Matcher("fast", backend_name, 4000, precision="fp32").extract(image)
    assert len(actual) == 4000
    assert_parity(compare_features("fast", actual, extract_reference_features("fast", image, 4000), "fp32"))


@torch.no_grad()
def test_patch_scores_equal_reference(backend_name):
    patches = [gray[:128, :192].reshape(2, 64, 3, 64).swapaxes(1, 2).reshape(6, 64, 64) for gray in load_small_pair()]
    actual = Matcher("spectral", backend_name, precision="fp32").score_patches(*patches)
    expected = load_reference("spectral").verifier(*(torch.tensor(each).flatten(1).float() for each in patches))
    np.testing.assert_allclose(actual, expected, atol=5e-3)


@pytest.mark.parametrize("backend", ["cuda", "cpu"])
@pytest.mark.parametrize(("dtype", "protocol"), [(np.uint8, "dlpack"), (np.float32, "interface")])
def test_gpu_array_gives_the_features_of_its_host_copy(stream, backend, dtype, protocol):
    matcher = Matcher(backend=backend, max_keypoints=64)
    image = cv2.cvtColor(load_small_pair()[0], cv2.COLOR_GRAY2BGR).astype(dtype)
    assert_same_features(matcher.extract(copy_to_device(stream, image, protocol)), matcher.extract(image))


@pytest.mark.gpu
def test_pytorch_tensor_is_read_after_its_stream(real_driver):
    matcher = Matcher(backend="cuda", max_keypoints=64)
    image = load_small_pair()[0]
    expected = matcher.extract(image)
    source = torch.tensor(image, device="cuda")
    tensor = torch.zeros_like(source)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(50_000_000)
        assert_same_features(matcher.extract(tensor.copy_(source)), expected)


def test_batch_equals_single_frames(stream):
    matcher = Matcher(backend="cuda", max_keypoints=64)
    left, right = load_small_pair()
    images = [left, right, np.float32(left), *(left[: 60 + 5 * index, :90] for index in range(5))]
    for features, image in zip(matcher.extract_batch(images), images, strict=True):
        single_features = matcher.extract(image)
        assert_same_features(features, single_features)
        np.testing.assert_array_equal(features.frame, single_features.frame)
    with pytest.raises(InputError, match="NaN"):
        matcher.extract_batch([left, np.full(left.shape, np.nan)])
    assert_same_features(matcher.extract_batch([left, right])[1], matcher.extract(right))


@pytest.mark.parametrize("threads", [1, 3])
def test_large_image_is_uploaded_in_chunks(stream, threads):
    image = np.random.default_rng(0).random((601, 900), np.float32)
    features = Matcher("fast", "cuda", 8, threads, max_side=90, input_range=(0, 1)).extract(image)
    np.testing.assert_allclose(features.frame, cv2.resize(image * 255, (90, 60), interpolation=cv2.INTER_AREA), atol=1)


def test_features_match_after_pickling_and_under_other_matchers(stream):
    matcher = Matcher(backend="cuda", max_keypoints=100)
    features = matcher.extract_batch(load_small_pair())
    expected = matcher.match(*features)
    other_matcher = Matcher(backend="cuda", max_keypoints=100)
    for matches in other_matcher.match(*features), matcher.match(*pickle.loads(pickle.dumps(features))):
        np.testing.assert_allclose(matches.points1, expected.points1, atol=1e-3)
    assert_parity([compare_matches("fast", get_matcher().match(*features), expected, "int8")])


def test_threads_share_one_matcher(stream):
    matcher = Matcher(backend="cuda", max_keypoints=64)
    left, right = load_small_pair()
    pairs = [(left[:90, index * 9 : 120], right[:90, :120]) for index in range(6)]
    with ThreadPoolExecutor(4) as pool:
        for matches, pair in zip(list(pool.map(lambda pair: matcher.match(*pair), pairs)), pairs, strict=True):
            np.testing.assert_array_equal(matches.points1, matcher.match(*pair).points1)


def test_kernel_benchmark_runs_both_kernels(stream):
    reference = load_reference("rfnet")
    frame = torch.tensor(load_small_pair()[0][:48, :64])
    with torch.no_grad():
        cases = create_kernel_cases(reference, frame, reference.extract(frame, 8))
        for run_kernel, run_pytorch in cases.values():
            run_kernel()
            run_pytorch()
    assert list(cases) == ["sampling kernel", "softmax-NMS kernel"]
