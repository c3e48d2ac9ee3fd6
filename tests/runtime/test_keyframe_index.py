"""KeyframeIndex, on photos of unrelated scenes and on rendered views of them."""

import tracemalloc
import zipfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from runtime import Features, InputError, KeyframeIndex, ModelError
from runtime.backends.cpu import retrieval
from runtime.backends.cpu.loader import load_core
from runtime.core.geometry import warp_points
from tests.helpers.images import add_noise, generators, get_matcher, load_scenes, rotate_image

SIZE = (400, 300)
INDEXED_SCENE_COUNT = 5
FORMAT_1_BUNDLE = Path(__file__).parents[1] / "fixtures/format1/bundle"


@cache
def extract_scene(scene_index):
    return get_matcher().extract(load_scenes(SIZE)[scene_index])


@pytest.fixture
def index():
    index = KeyframeIndex(get_matcher())
    for key in range(INDEXED_SCENE_COUNT):
        index.add(key, extract_scene(key))
    return index


def draw_banner(image, second):
    image = cv2.rectangle(image.copy(), (0, 0), (300, 24), 0, -1)
    return cv2.putText(image, f"2026-03-14 09:26:{second:02d} CAM 01", (6, 18), cv2.FONT_HERSHEY_SIMPLEX, 0.55, 255, 2)


def get_keys(results):
    return [result.key for result in results]


def rewrite_array(path, name, change):
    arrays = dict(np.load(path))
    arrays[name] = change(arrays[name])
    np.savez(path, **arrays)


@pytest.mark.parametrize(("scene_index", "degrees", "scale"), [(0, 0, 1.3), (1, 67, 1), (2, 180, 0.8), (3, -115, 1.2)])
def test_query_finds_a_dark_rotated_view(index, scene_index, degrees, scale):
    view, homography = rotate_image(load_scenes(SIZE)[scene_index], degrees, scale)
    features = index.matcher.extract(add_noise(60 * (view / 255) ** 1.5))
    [result] = index.query(features)
    assert result.key == scene_index
    assert index.find_candidates(features, 3)[0] == scene_index

    query_rows, keyframe_rows = result.matches.indices.T
    expected = warp_points(extract_scene(scene_index).keypoints[keyframe_rows], homography)
    assert len(result.matches) >= result.score > 30
    assert np.mean(np.linalg.norm(features.keypoints[query_rows] - expected, axis=1) < 4) > 0.85


def test_true_keyframe_is_found_beyond_the_shortlist():
    matcher = get_matcher(max_keypoints=200)
    index = KeyframeIndex(matcher)
    distractors = [matcher.extract(scene) for scene in load_scenes(SIZE)[1:]]
    for key in range(300):
        index.add(key, matcher.extract(load_scenes(SIZE)[0]) if key == 250 else distractors[key % len(distractors)])
    features = matcher.extract(rotate_image(load_scenes(SIZE)[0], 100)[0])
    assert get_keys(index.query(features)) == [250]
    assert sorted(index.find_candidates(features, 1000)) == list(range(300))


def test_results_are_ordered_by_overlap_and_limited_by_count():
    matcher = get_matcher()
    scene = load_scenes()[0]
    index = KeyframeIndex(matcher)
    for left in (200, 20, 110):
        index.add(left, matcher.extract(scene[:300, left : left + 400]))
    features = matcher.extract(scene[:300, :400])
    assert get_keys(index.query(features)) == [20, 110, 200]
    assert get_keys(index.query(features, count=1)) == [20]


@pytest.mark.parametrize("scene_index", [5, 6])
def test_unseen_place_has_no_result(index, scene_index):
    assert index.query(extract_scene(scene_index)) == []
    assert len(index.find_candidates(extract_scene(scene_index), 4)) == 4


def test_shared_banner_neither_gives_nor_hides_a_result():
    matcher = get_matcher()
    index = KeyframeIndex(matcher)
    scenes = load_scenes(SIZE)
    for key in range(INDEXED_SCENE_COUNT):
        index.add(key, matcher.extract(draw_banner(scenes[key], key)))
    for scene in scenes[INDEXED_SCENE_COUNT:]:
        assert index.query(matcher.extract(draw_banner(scene, 30))) == []
    for view in add_noise(scenes[1]), rotate_image(scenes[1], 90)[0]:
        assert get_keys(index.query(matcher.extract(draw_banner(view, 30)))) == [1]


@pytest.mark.parametrize("model", ["accurate", "spectral", "rfnet", "vggdet", FORMAT_1_BUNDLE])
def test_other_models_find_a_shifted_view(model):
    matcher = get_matcher(model, 150)
    index = KeyframeIndex(matcher)
    for key in range(3):
        index.add(key, matcher.extract(load_scenes(SIZE)[key][50:200, 100:300]))
    assert get_keys(index.query(matcher.extract(load_scenes(SIZE)[1][60:210, 85:285]))) == [1]


def test_rfnet_finds_a_rotated_view():
    matcher = get_matcher("rfnet", 150)
    index = KeyframeIndex(matcher)
    views = [scene[50:200, 100:300] for scene in load_scenes(SIZE)[:3]]
    for key, view in enumerate(views):
        index.add(key, matcher.extract(view))
    assert get_keys(index.query(matcher.extract(np.rot90(views[1])))) == [1]


def test_empty_index_and_empty_features_give_no_result(index):
    blank = index.matcher.extract(np.zeros(SIZE, np.uint8))
    assert KeyframeIndex(index.matcher).query(extract_scene(0)) == []
    assert index.query(blank) == []
    index.add("blank", blank)
    assert get_keys(index.query(extract_scene(0))) == [0]


def test_remove_keeps_the_other_keyframes(index):
    index.remove(1)
    index.remove(3)
    index.add("one", extract_scene(1))
    assert list(index) == [0, 2, 4, "one"]
    assert 3 not in index
    found_keys = [get_keys(index.query(extract_scene(key))) for key in range(INDEXED_SCENE_COUNT)]
    assert found_keys == [[0], ["one"], [2], [], [4]]


def test_stored_features_keep_their_keypoints(index):
    expected = extract_scene(2)
    actual = index.get_features(2)
    for name in ("keypoints", "scores", "sizes", "angles", "image_size"):
        np.testing.assert_array_equal(getattr(actual, name), getattr(expected, name))
    assert (actual.descriptors * expected.descriptors).sum(1).min() > 0.97
    assert actual.frame is None


def test_keyframe_takes_at_most_160_kilobytes(tmp_path):
    features = get_matcher().extract(load_scenes()[0])
    assert len(features) == 1024
    index = KeyframeIndex(get_matcher())
    index.add(0, features)
    tracemalloc.start()
    for key in range(1, 20):
        index.add(key, features)
    byte_count = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    index.save(tmp_path / "index")
    assert byte_count / 19 < 160_000
    assert (tmp_path / "index").stat().st_size / 20 < 160_000


@pytest.mark.parametrize("is_empty", [False, True])
def test_loaded_index_gives_the_same_results_and_can_change(index, tmp_path, is_empty):
    index.add('hall "é"', extract_scene(5))
    for key in list(index) if is_empty else [0]:
        index.remove(key)
    index.save(tmp_path / "index")
    loaded = KeyframeIndex.load(tmp_path / "index", index.matcher)
    assert set(loaded) == set(index)
    for features in extract_scene(4), extract_scene(5):
        actual, expected = ([(each.key, each.score) for each in source.query(features)] for source in (loaded, index))
        assert actual == expected
        assert len(actual) == (not is_empty)
    loaded.add("new", extract_scene(6))
    loaded.remove(next(iter(loaded)))
    assert get_keys(loaded.query(extract_scene(6))) == ([] if is_empty else ["new"])


def test_interrupted_save_keeps_the_previous_file(index, tmp_path, monkeypatch):
    def interrupt(*arguments):
        raise KeyboardInterrupt

    index.save(tmp_path / "index")
    index.remove(0)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(zipfile.ZipFile, "_write_end_record", interrupt)
        index.save(tmp_path / "index")
    assert len(KeyframeIndex.load(tmp_path / "index", index.matcher)) == INDEXED_SCENE_COUNT
    assert [path.name for path in tmp_path.iterdir()] == ["index"]


@pytest.mark.parametrize(
    ("corrupt", "expected_message"),
    [
        (Path.unlink, "cannot read"),
        (lambda path: path.write_bytes(path.read_bytes()[:-5000]), "corrupt"),
        (lambda path: path.write_bytes(path.read_bytes()[:-5000] + b"12345678" + path.read_bytes()[-4992:]), "CRC"),
        (lambda path: extract_scene(0).save(path), "not a keyframe index"),
        (lambda path: rewrite_array(path, "index_format", lambda value: value + 1), "'index_format' is 2"),
        (lambda path: rewrite_array(path, "keypoint_counts", lambda value: value - 1), "corrupt"),
        (lambda path: rewrite_array(path, "global_descriptors", lambda value: value[1:]), "corrupt"),
        (lambda path: rewrite_array(path, "global_descriptors", lambda value: value[0, 0]), "corrupt"),
        (lambda path: rewrite_array(path, "records", lambda value: value[:, :-4]), "corrupt"),
        (lambda path: rewrite_array(path, "centroids", lambda value: value[:, :64]), "corrupt"),
    ],
)
def test_bad_file_is_named(index, tmp_path, corrupt, expected_message):
    path = tmp_path / "index.npz"
    index.save(path)
    corrupt(path)
    with pytest.raises(InputError, match=expected_message) as error:
        KeyframeIndex.load(path, index.matcher)
    assert str(path) in str(error.value)


def test_another_model_is_named(index, tmp_path):
    accurate = get_matcher("accurate", 150)
    index.save(tmp_path / "index")
    with pytest.raises(ModelError, match=r"index of the model fast .* runs accurate"):
        KeyframeIndex.load(tmp_path / "index", accurate)
    with pytest.raises(ModelError, match=r"accurate .* runs fast"):
        index.query(accurate.extract(load_scenes(SIZE)[0]))


@pytest.mark.parametrize(
    ("call", "expected_message"),
    [
        (lambda index: index.add(np.int64(2), extract_scene(0)), "key 2 is already in the index"),
        (lambda index: index.add((1, 2), extract_scene(0)), "string or an integer"),
        (lambda index: index.add("image", load_scenes(SIZE)[0]), "got ndarray"),
        (lambda index: index.add("map", Features.concatenate([extract_scene(0)] * 2)), "one image"),
        (lambda index: index.remove("2"), "key '2' is not in the index"),
        (lambda index: index.query(extract_scene(0), count=0), "count"),
        (lambda index: KeyframeIndex("fast"), "must be a Matcher"),
    ],
)
def test_bad_argument_is_named(index, call, expected_message):
    with pytest.raises(InputError, match=expected_message):
        call(index)
    assert len(index) == INDEXED_SCENE_COUNT


def test_queries_run_while_another_thread_changes_the_index(index):
    def move_keyframe(key):
        index.add(key + 100, extract_scene(6))
        index.remove(key + 100)
        return get_keys(index.query(extract_scene(key % INDEXED_SCENE_COUNT), 1))

    with ThreadPoolExecutor(3) as executor:
        assert list(executor.map(move_keyframe, range(15))) == [[key % INDEXED_SCENE_COUNT] for key in range(15)]


@given(generators, st.sampled_from([1, 3, 30, 128, 257]), st.sampled_from([0, 1, 9, 70, 1030]))
def test_kernels_stay_in_bounds_for_any_features_and_any_file(rng, dimension, count):
    def draw_values(*shape):
        values = rng.normal(0, 100, shape)
        return np.where(rng.random(shape) < 0.02, rng.choice([np.nan, np.inf, -1e30, 0], shape), values)

    features = replace(
        extract_scene(0),
        keypoints=draw_values(count, 2),
        descriptors=draw_values(count, dimension),
        image_size=tuple(rng.choice([1, 50, 5000], 2).tolist()),
        **{name: draw_values(count) for name in ("scores", "sizes", "angles")},
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(retrieval, "load_core", partial(load_core, check_bounds=True))
        retriever = retrieval.Retriever(retrieval.generate_vocabulary(dimension), 1)
        restored = retrieval.decompress_features(retrieval.compress_features(features), dimension)
    global_descriptor = retriever.encode(features)
    keyframes = np.stack([rng.integers(0, 256, len(global_descriptor), np.uint8), global_descriptor])
    assert sorted(retriever.search(keyframes, features, 5, sector_count=8)) == ([0, 1] if count else [])
    np.testing.assert_array_equal(restored["keypoints"], features.keypoints)
    np.testing.assert_allclose(np.linalg.norm(restored["descriptors"], axis=1), 1, atol=1e-5)
