"""What a frame asks of the driver, and what happens when the driver fails. The emulator counts, and fails on demand."""

import gc
import multiprocessing
import threading

import numpy as np
import pytest

from runtime import BackendError, InputError, Matcher
from runtime.backends.gpu import feature_cache
from tests.helpers.images import assert_same_features, load_small_pair, load_stereo_pair
from tests.runtime.backends.gpu.runners import EmulatedEngine, InterfaceArray

SETUP_FUNCTIONS = {"cuMemAlloc", "cuMemHostAlloc", "cuStreamBeginCapture"}


@pytest.fixture
def matcher(emulated_driver):
    return Matcher(backend="tensorrt", max_keypoints=64)


@pytest.fixture
def image():
    return load_small_pair()[0][:80, :100].copy()


def count_work(driver, function):
    """Return the result of `function`, its driver calls, and the operations that completed during it."""
    calls = driver.calls.copy()
    driver.operations.clear()
    result = function()
    return result, driver.calls - calls, +driver.operations


def test_frame_and_match_are_each_one_upload_graph_download_and_synchronization(emulated_driver):
    """docs/gpu.md quotes these counts."""
    matcher = Matcher(backend="tensorrt")
    left, right = load_stereo_pair((640, 480))
    left_features = matcher.extract(left)
    right_features, calls, operations = count_work(emulated_driver, lambda: matcher.extract(right))
    assert (calls["cuLaunchKernel"], calls["cuGraphLaunch"], calls["cuStreamSynchronize"]) == (1, 1, 1)
    assert operations == {
        "upload": 1,
        "upload bytes": 307_200,
        "kernel": 14,
        "network": 1,
        "copy": 1,
        "copy bytes": 831_488,
        "download": 1,
        "download bytes": 553_472,
    }
    matcher.match(left_features.take(slice(9)), right_features.take(slice(9)))
    matches, calls, operations = count_work(emulated_driver, lambda: matcher.match(left_features, right_features))
    assert len(matches) > 400
    assert (calls["cuLaunchKernel"], calls["cuGraphLaunch"], calls["cuStreamSynchronize"]) == (0, 1, 1)
    assert operations == {"upload": 1, "upload bytes": 16_896, "kernel": 24, "download": 1, "download bytes": 37_120}
    assert sum(emulated_driver.device_allocations.values()) < 16e6


@pytest.mark.parametrize("model", ["fast", "accurate"])
def test_rotated_pair_is_one_graph_launch(emulated_driver, model):
    matcher = Matcher(model, "cuda", 64)
    image = load_small_pair()[0]
    features = matcher.extract_batch([image, np.rot90(image, -1)])
    matcher.match(features[0], features[0])
    matches, calls, operations = count_work(emulated_driver, lambda: matcher.match(*features))
    assert matches.roll == 90
    assert (calls["cuLaunchKernel"], calls["cuGraphLaunch"], calls["cuStreamSynchronize"]) == (0, 1, 1)
    assert (operations["upload"], operations["download"]) == (1, 1)


def test_batch_uploads_on_a_second_stream_and_synchronizes_once(emulated_driver, matcher, image):
    matcher.extract_batch([image] * 3)
    _, calls, _ = count_work(emulated_driver, lambda: matcher.extract_batch([image] * 3))
    assert (calls["cuGraphLaunch"], calls["cuStreamWaitEvent"], calls["cuStreamSynchronize"]) == (3, 2, 1)


def test_frame_is_downloaded_once_when_it_is_read(emulated_driver, matcher, image):
    features = matcher.extract(image).take(slice(5))
    frame, _, operations = count_work(emulated_driver, lambda: features.frame)
    np.testing.assert_array_equal(frame, image)
    assert operations == {"download": 1, "download bytes": image.size}
    assert not count_work(emulated_driver, lambda: features.frame)[2]


@pytest.mark.parametrize(("interface", "awaited"), [({"stream": 77}, [77]), ({"stream": None}, []), ({}, [1])])
def test_gpu_array_is_awaited_and_never_copied(emulated_driver, matcher, image, interface, awaited):
    expected = matcher.extract(image)
    pixels = np.float32(image)
    array = InterfaceArray(pixels.ctypes.data, image.shape, np.float32, **interface)
    mask = InterfaceArray(image.ctypes.data, image.shape, np.uint8, stream=None)
    features, _, operations = count_work(emulated_driver, lambda: matcher.extract(array, mask))
    assert len(features) == len(expected)
    assert emulated_driver.awaited_streams == awaited
    assert (operations["upload"], operations["download"]) == (0, 1)


def test_varying_keypoint_count_does_not_allocate(emulated_driver, matcher, image):
    sparse_image = np.pad(image[20:40, 20:40], ((20, 40), (20, 60)), "edge")
    matcher.warmup(image.shape)
    _, calls, _ = count_work(emulated_driver, lambda: [matcher.match(image, sparse_image) for _ in range(3)])
    assert not calls.keys() & SETUP_FUNCTIONS


def test_retained_features_do_not_fill_the_gpu(emulated_driver, matcher, monkeypatch):
    monkeypatch.setattr(feature_cache, "MAX_CACHE_BYTES", 130_000)
    images = [load_small_pair()[0][:80, offset : offset + 100] for offset in range(8)]
    features = matcher.extract_batch(images[:4])
    allocated_bytes = sum(emulated_driver.device_allocations.values())
    features += matcher.extract_batch(images[4:])
    assert sum(emulated_driver.device_allocations.values()) == allocated_bytes
    np.testing.assert_array_equal([each.frame for each in features], images)
    expected = matcher.match(images[0], images[7])
    np.testing.assert_allclose(matcher.match(features[0], features[7]).points1, expected.points1, atol=1e-3)


def test_arrays_with_a_device_copy_are_read_only(matcher, image):
    features = matcher.extract(image)
    for array in features.descriptors, features.frame:
        with pytest.raises(ValueError, match="read-only"):
            array[0] = 0


def test_collected_matcher_frees_its_memory(emulated_driver, image):
    Matcher("spectral", "tensorrt", 16, verify=True).match(image, image[::-1])
    gc.collect()
    assert not emulated_driver.device_allocations
    assert not emulated_driver.pinned_allocations


@pytest.mark.parametrize("function_name", ["cuMemAlloc", "cuMemHostAlloc", "cuLaunchKernel"])
@pytest.mark.parametrize("stage", ["extract", "match"])
def test_failed_call_leaves_the_matcher_usable(emulated_driver, matcher, image, function_name, stage):
    source = image if stage == "extract" else matcher.extract(image)
    emulated_driver.injected_statuses[function_name] = emulated_driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY
    with pytest.raises(BackendError, match="out of memory"):
        matcher.match(source, source)
    assert len(matcher.match(source, source)) == 64


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ({"operation_kind": "upload"}, "reads host memory"),
        ({"operation_kind": "callback"}, "calls a host function"),
        ({"is_capturable": False}, "not stream-capturable"),
        ({}, "CUDA_ERROR_STREAM_CAPTURE_INVALIDATED"),
    ],
)
def test_failed_capture_is_logged_once_and_the_work_runs_directly(
    emulated_driver, matcher, image, trt, monkeypatch, caplog, fault, cause
):
    if "is_capturable" in fault and trt.__name__ != "tensorrt_rtx":
        pytest.skip("only TensorRT-RTX reports this")
    for name, value in fault.items():
        monkeypatch.setattr(EmulatedEngine, name, value)
    if not fault:
        emulated_driver.injected_statuses["cuStreamEndCapture"] = getattr(emulated_driver.CUresult, cause)
    assert_same_features(matcher.extract(image), matcher.extract(image))
    assert not emulated_driver.calls["cuGraphLaunch"]
    assert caplog.text.count(cause) == 1


def test_frame_outside_the_engine_profile_is_named(emulated_driver):
    with pytest.raises(InputError, match="8 to 2048 pixels, got 2100x20"):
        Matcher("vggdet", "tensorrt", max_side=None).extract(np.zeros((20, 2100), np.uint8))


@pytest.mark.filterwarnings("ignore:.*use of fork")
def test_forked_child_raises_while_another_thread_holds_the_stream(matcher, image, caplog):
    features = matcher.extract(image)
    is_holding = threading.Event()
    may_continue = threading.Event()

    def block_stage(stage, seconds=None):
        is_holding.set()
        may_continue.wait()

    def run_child():
        for function in (
            lambda: matcher.extract(image),
            lambda: matcher.match(features, features),
            lambda: features.frame,
        ):
            with pytest.raises(BackendError, match="forked"):
                function()
        assert Matcher().backend == "cpu"
        assert "forked" in caplog.text

    thread = threading.Thread(target=matcher.match, args=(features, features), kwargs={"record_stage": block_stage})
    thread.start()
    is_holding.wait()
    child = multiprocessing.get_context("fork").Process(target=run_child, daemon=True)
    child.start()
    child.join(timeout=60)
    may_continue.set()
    thread.join()
    assert child.exitcode == 0
