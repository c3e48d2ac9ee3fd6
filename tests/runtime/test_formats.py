"""Feature files and bundles: those of the released formats open whole, and corrupt ones are rejected."""

import json
import shutil
from dataclasses import fields, replace

import cv2
import numpy as np
import pytest

from runtime import Features, InputError, Matcher, ModelError
from runtime.bundle import MANIFEST_FILE, MODELS_DIRECTORY, WEIGHTS_FILE, Bundle
from runtime.core.config import MatchingConfig
from runtime.core.manifest import MATCHING_KEYS, serialize_manifest
from tests.fixtures import FORMAT_1_DIRECTORY
from tests.helpers.images import assert_same_features, get_matcher, load_small_pair

FORMAT_1_IMAGE = FORMAT_1_DIRECTORY / "images/left.png"


def test_format_1_features_open_whole(model):
    path = FORMAT_1_DIRECTORY / f"{model}.npz"
    features = Features.load(path)
    with np.load(path) as stored:
        for name in set(stored) - {"format"}:
            np.testing.assert_array_equal(getattr(features, name), stored[name])
    assert len(features) == 64
    assert (features.frame is not None) == (model in ("accurate", "spectral"))


@pytest.mark.parametrize("model", ["fast", "accurate", "spectral"])
def test_format_1_features_match_newly_extracted_frames(model):
    matches = get_matcher(model).match(Features.load(FORMAT_1_DIRECTORY / f"{model}.npz"), FORMAT_1_IMAGE)
    assert len(matches) >= 60
    assert np.median(matches.scores) > 0.98
    assert np.abs(matches.points0 - matches.points1).max() < 2


@pytest.mark.parametrize("matcher_model", ["fast", "rfnet"])
def test_features_with_one_identifier_match_under_any_matcher(model, matcher_model):
    features = Features.load(FORMAT_1_DIRECTORY / f"{model}.npz")
    matches = get_matcher(matcher_model).match(features, features.take(slice(None, None, -1)))
    assert len(matches) == 64
    np.testing.assert_array_equal(matches.indices.sum(1), 63)


@pytest.mark.parametrize("model", ["rfnet", "vggdet"])
def test_format_1_features_of_a_retrained_model_are_rejected_against_new_frames(model):
    with pytest.raises(ModelError, match="extract"):
        get_matcher(model).match(Features.load(FORMAT_1_DIRECTORY / f"{model}.npz"), FORMAT_1_IMAGE)


def test_mixed_identifiers_raise(matcher):
    features = Features.load(FORMAT_1_DIRECTORY / "accurate.npz")
    with pytest.raises(ModelError, match=r"accurate .* fast"):
        matcher.match(features, FORMAT_1_IMAGE)
    with pytest.raises(ModelError, match=r"accurate .* fast"):
        Features.concatenate([features, matcher.extract(FORMAT_1_IMAGE)])


@pytest.mark.parametrize("precision", ["int8", "fp32"])
def test_format_1_bundle_reproduces_its_features(precision):
    matcher = Matcher(FORMAT_1_DIRECTORY / "bundle", "cpu", max_keypoints=64, precision=precision)
    matches = matcher.match(Features.load(FORMAT_1_DIRECTORY / "fast.npz"), FORMAT_1_IMAGE)
    assert not matcher.bundle.config.matching.use_guided_matching
    assert len(matches) >= 62
    assert matches.scores.min() > 0.97
    assert np.abs(matches.points0 - matches.points1).max() < 0.5


def test_format_1_manifest_keeps_its_keys_and_values_when_migrated():
    directory = FORMAT_1_DIRECTORY / "bundle"
    stored = json.loads((directory / MANIFEST_FILE).read_bytes())
    migrated = json.loads(serialize_manifest(Bundle.open(directory)))
    assert {key: migrated[key] for key in stored} == stored | {"format": 2}


def test_manifest_stores_every_matching_field():
    assert set(MATCHING_KEYS) == {field.name for field in fields(MatchingConfig)}


def test_matching_thresholds_come_from_the_bundle(tmp_path):
    directory = shutil.copytree(MODELS_DIRECTORY / "fast", tmp_path / "bundle")
    stored = json.loads((directory / MANIFEST_FILE).read_bytes())
    stored["matching"] |= {"use_guided_matching": False, "inlier_tolerance_px": 1e-9, "local_residual_weight": 0}
    (directory / MANIFEST_FILE).write_text(json.dumps(stored))
    pair = load_small_pair()
    assert len(Matcher(directory, "cpu").match(*pair)) < 0.9 * len(get_matcher().match(*pair))


def test_features_round_trip_at_full_precision(model, tmp_path):
    matcher = get_matcher(model, 256, max_side=300)
    features = matcher.extract(cv2.resize(load_small_pair()[0], (4000, 3000)))
    features = replace(features, keypoints=np.r_[[[3001.25, 2000.125]], features.keypoints[1:]])
    features.save(tmp_path / "no suffix")
    loaded = Features.load(tmp_path / "no suffix")
    assert loaded.keypoints[0].tolist() == [3001.25, 2000.125]
    assert loaded.image_size == (4000, 3000)
    assert_same_features(loaded, features)
    assert len(matcher.match(loaded, features)) > 200


def test_saved_features_contain_the_image_only_on_request(tmp_path, photo):
    features = get_matcher("accurate", 64).extract(photo)
    features.save(tmp_path / "default.npz")
    features.save(tmp_path / "with_frame.npz", include_frame=True)
    assert Features.load(tmp_path / "default.npz").frame is None
    assert (tmp_path / "default.npz").stat().st_size < 40_000
    np.testing.assert_array_equal(Features.load(tmp_path / "with_frame.npz").frame, photo)


def test_map_points_round_trip(tmp_path, matcher):
    Features.concatenate(matcher.extract_batch(load_small_pair())).save(tmp_path / "map.npz")
    assert not Features.load(tmp_path / "map.npz").is_single_image


def test_truncated_feature_file_is_rejected(tmp_path):
    (tmp_path / "truncated.npz").write_bytes((FORMAT_1_DIRECTORY / "fast.npz").read_bytes()[:999])
    with pytest.raises(InputError, match=r"truncated\.npz is corrupt"):
        Features.load(tmp_path / "truncated.npz")


@pytest.mark.parametrize(
    ("file_name", "precision"), [(MANIFEST_FILE, "int8"), (WEIGHTS_FILE, "int8"), ("descriptor.fp32.onnx", "fp32")]
)
def test_truncated_bundle_is_rejected(tmp_path, file_name, precision):
    path = shutil.copytree(MODELS_DIRECTORY / "fast", tmp_path / "bundle") / file_name
    path.write_bytes(path.read_bytes()[:-40])
    with pytest.raises(ModelError, match=f"{file_name} is corrupt"):
        Matcher(path.parent, "cpu", precision=precision)


def test_later_formats_are_rejected(tmp_path):
    (tmp_path / MANIFEST_FILE).write_text(json.dumps({"format": 99}))
    with pytest.raises(ModelError, match="upgrade rfmatch"):
        Matcher(tmp_path)
    np.savez(tmp_path / "features.npz", format=99)
    with pytest.raises(InputError, match="upgrade rfmatch"):
        Features.load(tmp_path / "features.npz")
