"""The installed C++ package, used from a separate project under AddressSanitizer and UBSan, against Python.

cpp_bindings/install.sh PREFIX -DCMAKE_CXX_FLAGS=-fsanitize=address,undefined
RFMATCH_CPP=PREFIX pytest tests/cpp_bindings
"""

import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import cv2
import numpy as np
import pytest

from runtime import Features, KeyframeIndex, Tracker, samples
from runtime.core.features import PER_KEYPOINT_FIELDS
from tests.fixtures import FORMAT_1_DIRECTORY
from tests.helpers.images import (
    get_matcher,
    load_scenes,
    load_small_pair,
    load_stereo_pair,
    make_hard_pair,
    rotate_image,
)

PREFIX = Path(os.environ.get("RFMATCH_CPP", "")).absolute()
PROJECT_DIRECTORY = Path(__file__).parents[2] / "cpp_bindings/tests"
MODELS_DIRECTORY = PREFIX / "share/rfmatch/models"
MAX_KEYPOINTS = 300

pytestmark = pytest.mark.skipif("RFMATCH_CPP" not in os.environ, reason="set RFMATCH_CPP to the C++ library's prefix")


def run_program(*command, expected_status=0, **variables):
    """Return the standard output of `command`, or its standard error if it is expected to fail."""
    environment = {
        "PATH": os.environ["PATH"],
        "UBSAN_OPTIONS": "halt_on_error=1",
        "LSAN_OPTIONS": f"suppressions={PROJECT_DIRECTORY}/leaks.supp",
        **variables,
    }
    process = subprocess.run(list(map(str, command)), capture_output=True, text=True, env=environment)
    assert process.returncode == expected_status, process.stdout + process.stderr
    return process.stderr if expected_status else process.stdout


@pytest.fixture(scope="module")
def build_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("cpp")
    flags = "-DCMAKE_CXX_FLAGS=-fsanitize=address,undefined"
    run_program("cmake", "-S", PROJECT_DIRECTORY, "-B", directory, f"-DCMAKE_PREFIX_PATH={PREFIX}", flags)
    run_program("cmake", "--build", directory, "--parallel", 2)
    return directory


@pytest.fixture
def run_driver(build_directory, tmp_path):
    """Return a function that runs tests/driver.cpp. It passes arrays as PNG files, and Features as .npz files."""

    def write_input(index, value):
        if isinstance(value, Features):
            value.save(path := tmp_path / f"input{index}.npz", include_frame=True)
            return path
        if isinstance(value, np.ndarray):
            cv2.imwrite(path := str(tmp_path / f"input{index}.png"), value)
            return path
        return value

    def run(model, command, *inputs, expected_status=0, **options):
        paths = [write_input(index, value) for index, value in enumerate(inputs)]
        words = [f"{name}={float(value)}" for name, value in ({"max_keypoints": MAX_KEYPOINTS} | options).items()]
        arguments = (MODELS_DIRECTORY / model, command, *paths, *words)
        return run_program(build_directory / "driver", *arguments, expected_status=expected_status)

    return run


@pytest.fixture
def output_path(tmp_path):
    return tmp_path / "output.npz"


def parse_rows(text):
    return np.loadtxt(text.splitlines(), np.float32, ndmin=2)


def assert_equal_features(actual, expected):
    assert len(expected) > 0
    for name in (*PER_KEYPOINT_FIELDS, "image_size", "model", "weights", "is_single_image"):
        np.testing.assert_array_equal(getattr(actual, name), getattr(expected, name), err_msg=name)


def assert_equal_matches(text, expected, label=0):
    assert len(expected) > 10
    labels = np.full(len(expected), label)
    rolls = np.full(len(expected), expected.roll)
    expected_rows = np.c_[labels, expected.indices, expected.points0, expected.points1, expected.scores, rolls]
    np.testing.assert_array_equal(parse_rows(text), expected_rows)


def create_guess(points, shift):
    guess = points + np.float32([shift, 0])
    guess[::10, 0] = np.nan
    return guess


def test_every_model_extracts_as_python_does(run_driver, model, output_path):
    image = cv2.imread(str(samples.LEFT))[100:300, 150:450]
    mask = (np.indices(image.shape[:2])[1] % 90 > 20).view(np.uint8)
    run_driver(model, "extract", image, mask, output_path, include_frame=True)
    actual = Features.load(output_path)
    expected = get_matcher(model, MAX_KEYPOINTS).extract(image, mask)
    assert_equal_features(actual, expected)
    np.testing.assert_array_equal(actual.frame, expected.frame)


@pytest.mark.parametrize(
    ("driver_options", "options"),
    [({"spread": True}, {"spread": True}), ({"fp32": True}, {"precision": "fp32"})],
)
def test_extraction_options(run_driver, photo, output_path, driver_options, options):
    run_driver("fast", "extract", photo, output_path, **driver_options)
    actual = Features.load(output_path)
    assert_equal_features(actual, get_matcher("fast", MAX_KEYPOINTS, **options).extract(photo))
    assert actual.frame is None


@pytest.mark.parametrize(
    ("convert", "driver_options", "options"),
    [
        (lambda image: image, {"max_side": 300}, {"max_side": 300}),
        (lambda image: image.astype(np.uint16) * 11 + 900, {}, {}),
        (lambda image: image[..., 1].astype(np.uint16) * 4, {"white": 1023}, {"input_range": (0, 1023)}),
        (lambda image: np.dstack([image, np.uint8(np.indices(image.shape[:2])[1] % 400 > 99) * 200]), {}, {}),
    ],
    ids=["downscaled", "uint16", "input_range", "alpha"],
)
def test_conversion_equals_pythons(run_driver, output_path, convert, driver_options, options):
    image = convert(cv2.imread(str(samples.LEFT)))
    run_driver("fast", "extract", image, output_path, include_frame=True, **driver_options)
    actual = Features.load(output_path)
    expected = get_matcher("fast", MAX_KEYPOINTS, **options).extract(image)
    np.testing.assert_array_equal(actual.frame, expected.frame)
    assert_equal_features(actual, expected)


@pytest.mark.parametrize(("model", "with_shape"), [("fast", True), ("rfnet", False)])
def test_describe(run_driver, output_path, model, with_shape):
    image = load_small_pair()[0]
    matcher = get_matcher(model, MAX_KEYPOINTS)
    source = matcher.extract(image).take(slice(None, None, -5))
    run_driver(model, "describe", image, source, output_path, **({"with_shape": True} if with_shape else {}))
    shape_arguments = (source.sizes, source.angles) if with_shape else ()
    assert_equal_features(Features.load(output_path), matcher.describe(image, source.keypoints, *shape_arguments))


@pytest.mark.parametrize("model", ["fast", "accurate", "spectral"])
@pytest.mark.parametrize("is_hard", [False, True])
def test_matches_equal_pythons(run_driver, model, is_hard):
    image0, image1 = make_hard_pair() if is_hard else load_stereo_pair((320, 216))
    image1 = np.ascontiguousarray(np.rot90(image1))
    expected = get_matcher(model, MAX_KEYPOINTS, verify=True).match(image0, image1)
    assert_equal_matches(run_driver(model, "match_images", image0, image1, verify=True), expected)


def test_roll_of_oriented_keypoints_equals_pythons(run_driver):
    image0, image1 = load_stereo_pair((320, 216))
    image1 = np.ascontiguousarray(np.rot90(image1))
    expected = get_matcher("rfnet", MAX_KEYPOINTS).match(image0, image1)
    assert expected.roll == 270
    assert_equal_matches(run_driver("rfnet", "match_images", image0, image1), expected)


def test_template_search_equals_pythons(run_driver, photo):
    crop = photo[200:320, 240:400]
    expected = get_matcher("fast", MAX_KEYPOINTS).match(crop, photo)
    assert expected.indices[:, 1].max() >= MAX_KEYPOINTS
    assert_equal_matches(run_driver("fast", "match_images", crop, photo), expected)


def test_matching_options(run_driver):
    matcher = get_matcher("fast", MAX_KEYPOINTS)
    pair = matcher.extract_batch(load_stereo_pair((320, 216)))
    guess = create_guess(pair[0].keypoints, -15)
    world = Features.concatenate([pair[1], pair[1].take(slice(50))])
    for features, options, expected in [
        (pair, {"refine": False}, matcher.match(*pair, refine=False)),
        (pair, {"radius": 20}, matcher.match(*pair, radius=20)),
        (pair, {"radius": 9, "guess": -15}, matcher.match(*pair, guess=guess, radius=9)),
        (pair, {"max_disparity": 18}, matcher.match_stereo(*pair, 18)),
        (pair, {"ratio": 0.75}, get_matcher(ratio=0.75).match(*pair)),
        ((pair[0], world), {}, matcher.match(pair[0], world)),
    ]:
        assert_equal_matches(run_driver("fast", "match", *features, **options), expected)
    rotated = matcher.extract(np.rot90(load_stereo_pair((320, 216))[0]))
    assert run_driver("fast", "match", pair[0], rotated, upright=True).count("\n") < 30


def test_take_and_concatenate_on_compressed_file(run_driver, tmp_path, output_path):
    stored_path = FORMAT_1_DIRECTORY / "fast.npz"
    np.savez_compressed(tmp_path / "compressed.npz", **np.load(stored_path))
    run_driver("fast", "concatenate", stored_path, tmp_path / "compressed.npz", output_path)
    features = Features.load(stored_path)
    assert_equal_features(Features.load(output_path), Features.concatenate([features.take([2, 0]), features]))


def test_format_1_bundle_runs_on_the_core(run_driver):
    bundle = FORMAT_1_DIRECTORY / "bundle"
    pair = load_stereo_pair((320, 216))
    assert_equal_matches(run_driver(bundle, "match_images", *pair), get_matcher(bundle, MAX_KEYPOINTS).match(*pair))


@pytest.mark.parametrize("options", [{}, {"radius": 12, "guess": 2}])
def test_tracks_equal_pythons(run_driver, options):
    photo = load_stereo_pair((320, 216))[0]
    frames = [rotate_image(photo, degrees)[0] for degrees in range(5)]
    frames[2] = np.zeros_like(photo)
    tracker = Tracker(get_matcher("fast", MAX_KEYPOINTS), options.get("radius"))
    expected_rows = []
    for index, frame in enumerate(frames):
        guess = create_guess(tracker.last.points, options["guess"]) if options and tracker.last else None
        tracks = tracker.update(frame, guess=guess)
        previous_rows = np.full(len(tracks), -1)
        previous_rows[tracks.matches.indices[:, 1]] = tracks.matches.indices[:, 0]
        expected_rows.append(np.c_[np.full(len(tracks), index), tracks.ids, tracks.ages, previous_rows, tracks.points])
    assert np.count_nonzero(tracks.ages == 3) > 50
    np.testing.assert_array_equal(parse_rows(run_driver("fast", "track", *frames, **options)), np.vstack(expected_rows))


def test_index_round_trips_between_languages(run_driver, tmp_path, output_path):
    matcher = get_matcher("fast", MAX_KEYPOINTS)
    scenes = load_scenes((320, 240))
    keyframes = matcher.extract_batch(scenes[:4])
    query = matcher.extract(rotate_image(scenes[3], 80)[0])
    index = KeyframeIndex(matcher)
    for key, features in zip(["obsolete", "küche", 7], keyframes, strict=False):
        index.add(key, features)
    index.save(tmp_path / "index.npz")
    text = run_driver("fast", "update_index", tmp_path / "index.npz", keyframes[3], query, output_path)

    index.add(99, keyframes[3])
    assert_equal_matches(text, index.query(query)[0].matches, label=99)
    loaded = KeyframeIndex.load(output_path, matcher)
    assert set(loaded) == {"küche", 7, 99}
    for key, features in zip(["küche", 7, 99], keyframes[1:], strict=True):
        assert loaded.find_candidates(features, 1) == [key]
        assert_equal_features(loaded.get_features(key), index.get_features(key))
    assert "is an index of the model fast" in run_driver("accurate", "update_index", output_path, expected_status=2)


def test_corrupt_bundles_are_rejected(run_driver, tmp_path):
    bundle = shutil.copytree(MODELS_DIRECTORY / "fast", tmp_path / "bundle")
    manifest = json.loads((bundle / "manifest.json").read_text())
    os.truncate(bundle / "weights.safetensors", 1000)
    for changes, message in [
        ({}, "weights.safetensors is corrupt"),
        ({"format": 3}, "upgrade rfmatch"),
        ({"matching": manifest["matching"] | {"max_seed_count": 0}}, "out of range"),
        ({"recipe": None}, "manifest.json is corrupt"),
    ]:
        (bundle / "manifest.json").write_text(json.dumps(manifest | changes))
        assert message in run_driver(bundle, "extract", expected_status=2)


@pytest.mark.parametrize(
    ("model", "variables", "expected_value"),
    [("fast", {}, ""), ("vggdet", {}, "1"), ("vggdet", {"ORT_DISABLE_TELEMETRY": "true"}, "true")],
)
def test_onnxruntime_is_loaded_on_demand_without_telemetry(build_directory, tmp_path, model, variables, expected_value):
    home = tmp_path / "home"
    home.mkdir()
    arguments = (MODELS_DIRECTORY / model, "extract", FORMAT_1_DIRECTORY / "images/left.png", tmp_path / "output.npz")
    command = ("unshare", "--net", "--map-root-user", build_directory / "driver", *arguments)
    assert run_program(*command, HOME=home, **variables) == expected_value
    assert not list(home.iterdir())


def test_library_links_only_system_libraries():
    dynamic_section = run_program("readelf", "--dynamic", PREFIX / "lib/librfmatch.so")
    assert "libstdc++" in dynamic_section
    assert not re.search("RPATH|RUNPATH|onnxruntime|python", dynamic_section)


def test_edge_cases_and_invalid_arguments(build_directory, tmp_path):
    cv2.imwrite(str(tmp_path / "photo.png"), load_small_pair()[0])
    run_program(build_directory / "api_test", MODELS_DIRECTORY, tmp_path / "photo.png", tmp_path)


def test_example_prints_pythons_match_count(build_directory, matcher):
    text = run_program(build_directory / "example/match_pair", samples.LEFT, samples.RIGHT)
    expected = matcher.match(cv2.imread(str(samples.LEFT)), cv2.imread(str(samples.RIGHT)))
    assert text == f"{len(expected)} matches of 1024 keypoints\n"


def test_benchmark_reports_both_stages(tmp_path):
    paths = [tmp_path / "0.pgm", tmp_path / "1.pgm"]
    for path, gray in zip(paths, load_small_pair(), strict=True):
        cv2.imwrite(str(path), gray)
    text = run_program(PREFIX / "bin/rfmatch-bench", MODELS_DIRECTORY / "fast", *paths, 1, 100)
    assert re.search(r"223x151, int8, 100 keypoints.*extract +median.*match +median", text, re.DOTALL)
