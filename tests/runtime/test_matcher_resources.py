"""A `Matcher`'s threads, processes, memory and imports."""

import gc
import multiprocessing
import pickle
import subprocess
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from runtime import BackendError, Matcher
from tests.helpers.images import assert_same_features, get_matcher, load_small_pair


def test_batches_and_threads_equal_serial_runs(model):
    matcher = get_matcher(model, 256)
    left, right = load_small_pair()
    frames = [left, right[:99], left * 0, right[:5], right] * 2
    expected_sets = [get_matcher(model, 256, threads=1).extract(frame) for frame in frames]

    def count_matches(features):
        return len(matcher.match(expected_sets[0], features))

    with ThreadPoolExecutor(4) as pool:
        threaded_sets = list(pool.map(matcher.extract, frames))
        assert list(pool.map(count_matches, expected_sets)) == list(map(count_matches, expected_sets))
    for actual_sets in threaded_sets, matcher.extract_batch(frames):
        for actual, expected in zip(actual_sets, expected_sets, strict=True):
            np.testing.assert_allclose(actual.keypoints, expected.keypoints, atol=1e-3)
            np.testing.assert_allclose(actual.descriptors, expected.descriptors, atol=1e-3)


@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
@pytest.mark.parametrize("start_method", ["spawn", "fork"])
def test_used_matcher_works_in_a_process_pool(photo, start_method):
    matcher = Matcher(backend="cpu", max_keypoints=700, threads=2)
    expected = matcher.extract(photo)
    assert pickle.loads(pickle.dumps(matcher)).options == matcher.options
    with multiprocessing.get_context(start_method).Pool(1) as pool:
        assert_same_features(pool.apply_async(matcher.extract, [photo]).get(60), expected)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_resident_memory_is_bounded():
    left, right = load_small_pair()

    def measure_resident_bytes(pair_count, matcher_count):
        for index in range(pair_count):
            get_matcher("fast", 64).match(left[: 60 + index % 50, :90], right[:70, : 60 + index % 70])
        for _ in range(matcher_count):
            Matcher(backend="cpu", max_keypoints=64).match(left, right)
        gc.collect()
        return int(Path("/proc/self/statm").read_text().split()[1]) * 4096

    initial_bytes = measure_resident_bytes(200, 10)
    assert measure_resident_bytes(2000, 50) - initial_bytes < 25e6


def test_matching_8192_keypoints_allocates_under_60_mb(matcher, photo):
    rng = np.random.default_rng(0)
    features = replace(
        matcher.extract(photo).take(np.arange(8192) % 1024),
        descriptors=rng.choice([-1, 1], (8192, 128)) / 128**0.5,
        keypoints=rng.random((8192, 2)) * 470 + 5,
    )
    tracemalloc.start()
    assert len(matcher.match(features, features)) == 8192
    assert len(matcher.match(features, features, radius=20)) == 8192
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 60e6


def test_matches_do_not_retain_descriptors_or_frames(matcher, photo):
    assert len(pickle.dumps(matcher.match(photo, photo[5:, 9:]))) < 80_000


def test_polar_models_import_no_framework_and_preserve_opencv_thread_count():
    program = """
import sys, cv2, runtime.cli, runtime.samples as samples
cv2.setNumThreads(3)
for model in "fast", "accurate":
    assert len(runtime.Matcher(model, "cpu", threads=1).match(samples.LEFT, samples.RIGHT)) > 400
assert cv2.getNumThreads() == 3
imported = {"torch", "onnx", "onnxruntime", "numba", "train", "export"} & sys.modules.keys()
assert not imported, imported
"""
    subprocess.run([sys.executable, "-c", program], check=True)


@pytest.mark.skipif(Path("/dev/nvidiactl").exists() or Path("/dev/nvmap").exists(), reason="there is a GPU")
@pytest.mark.parametrize("backend", ["cuda", "tensorrt"])
def test_named_backend_does_not_fall_back(backend):
    assert Matcher().backend == "cpu"
    with pytest.raises(BackendError, match="NVIDIA driver"):
        Matcher(backend=backend)
