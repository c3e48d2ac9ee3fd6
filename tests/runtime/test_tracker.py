"""Tracker, on videos that are rendered from photos under known motions."""

import copy
import pickle
from functools import partial

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from runtime import InputError, Matcher, Tracker
from runtime.backends.cpu import tracking
from runtime.backends.cpu.loader import load_core
from runtime.core.geometry import warp_points
from tests.helpers.images import add_noise, generators, get_matcher, load_scenes

WIDTH, HEIGHT = 320, 240
PAN_STEP_PX = 6
BANNER_HEIGHT = 30


@pytest.fixture
def pan(photo):
    """Frames in which the scene moves PAN_STEP_PX to the left."""
    return [photo[100 : 100 + HEIGHT, 100 + PAN_STEP_PX * index :][:, :WIDTH] for index in range(12)]


def create_tracker(max_keypoints=300, **options):
    return Tracker(get_matcher(max_keypoints=max_keypoints), **options)


def get_shifts(tracks0, tracks1):
    """Return the displacement of each track that both results have."""
    _, rows0, rows1 = np.intersect1d(tracks0.ids, tracks1.ids, return_indices=True)
    return tracks1.points[rows1] - tracks0.points[rows0]


def compute_homography(index, degrees, zoom):
    """Return the map from a 640x480 scene to the frame `index` of a camera that rolls, zooms, tilts and pans."""
    similarity = np.vstack([cv2.getRotationMatrix2D((320, 240), degrees * index, zoom**index), [0, 0, 1]])
    return np.array([[1, 0, 1.3 * index - 160], [0, 1, -0.7 * index - 120], [1e-5 * index, 0, 1]]) @ similarity


def track_warped_scene(scene, degrees, zoom, degrade=lambda frame, index: frame):
    """Return the error after 30 frames of each first track that is alive, and their fraction of those in view."""
    tracker = create_tracker()
    results = []
    for index in range(31):
        homography = compute_homography(index, degrees, zoom)
        frame = cv2.warpPerspective(scene, homography, (WIDTH, HEIGHT), flags=cv2.INTER_CUBIC)
        results.append(tracker.update(add_noise(degrade(frame, index) * (1 - index / 100), seed=index)))
    expected = warp_points(results[0].points, homography @ np.linalg.inv(compute_homography(0, degrees, zoom)))
    _, rows0, rows1 = np.intersect1d(results[0].ids, results[-1].ids, return_indices=True)
    in_view_count = ((expected > 0) & (expected < [WIDTH - 1, HEIGHT - 1])).all(1).sum()
    return np.linalg.norm(results[-1].points[rows1] - expected[rows0], axis=1), len(rows0) / in_view_count


def draw_banner(frame):
    frame = cv2.rectangle(frame.copy(), (0, 0), (WIDTH, BANNER_HEIGHT), 0, -1)
    return cv2.putText(frame, "2026-03-14 09:26 CAM 01", (8, 22), cv2.FONT_HERSHEY_SIMPLEX, 0.6, 255, 2)


@pytest.mark.parametrize(("scene_index", "degrees", "zoom"), [(0, 2, 1), (1, 0.5, 1.02), (2, -1, 0.992), (3, 0, 1)])
def test_tracks_do_not_drift_in_30_frames(scene_index, degrees, zoom):
    errors, alive_fraction = track_warped_scene(load_scenes()[scene_index], degrees, zoom)
    assert np.mean(errors < 1) >= 0.95
    assert np.median(errors) < 0.3
    assert alive_fraction > 0.85


def test_blurred_frames_do_not_displace_tracks():
    def blur(frame, index):
        return cv2.blur(frame, (15, 1)) if index % 10 == 5 else frame

    errors, alive_fraction = track_warped_scene(load_scenes()[0], 0.5, 1, blur)
    assert np.mean(errors < 1) >= 0.95
    assert alive_fraction > 0.8


def test_tracks_do_not_follow_an_occluder():
    def occlude(frame, index):
        left = 10 * index - 60
        cover = np.roll(load_scenes()[1][100 : 100 + HEIGHT, 150 : 150 + WIDTH], left, axis=1)
        columns = slice(max(left, 0), max(left + 60, 0))
        frame[:150, columns] = cover[:150, columns]
        return frame

    errors, alive_fraction = track_warped_scene(load_scenes()[0], 0, 1, occlude)
    assert np.mean(errors < 1) >= 0.9
    assert alive_fraction > 0.3


def test_every_model_follows_a_pan(model, pan):
    tracker = Tracker(get_matcher(model, 100))
    first, _, last = (tracker.update(frame[:120, :160]) for frame in pan[:3])
    shifts = get_shifts(first, last)
    assert len(shifts) > 0.7 * len(first) > 20
    assert np.mean(np.abs(shifts - [-2 * PAN_STEP_PX, 0]).max(1) < 0.2) > 0.95


@pytest.mark.parametrize("radius", [None, 10])
@pytest.mark.parametrize("blank_count", [1, 3])
def test_ids_survive_blank_frames(pan, radius, blank_count):
    tracker = create_tracker(radius=radius)
    first = tracker.update(pan[0])
    second = tracker.update(pan[1])
    for _ in range(blank_count):
        assert len(tracker.update(np.zeros_like(pan[0]))) == 0
    assert tracker.last is second
    last = tracker.update(pan[2 + blank_count])

    shifts = get_shifts(first, last)
    assert len(shifts) > 0.8 * len(first)
    assert np.mean(np.abs(shifts - [-PAN_STEP_PX * (2 + blank_count), 0]).max(1) < 0.2) > 0.98
    assert np.median(last.ages[np.isin(last.ids, first.ids)]) == 2
    assert last.ids[last.ages == 0].min() > second.ids.max()


@pytest.mark.parametrize("max_missed_frames", [0, 2])
def test_tracks_end_after_max_missed_frames(pan, max_missed_frames):
    tracker = create_tracker(max_missed_frames=max_missed_frames)
    first = tracker.update(pan[0])
    for _ in range(max_missed_frames + 1):
        tracker.update(np.zeros_like(pan[0]))
    last = tracker.update(pan[0])
    assert len(last) == len(first)
    assert last.ids.min() > first.ids.max()


def test_scene_cut_starts_new_tracks_and_hides_the_old_ones(pan):
    tracker = create_tracker()
    first = tracker.update(pan[0])
    other = tracker.update(load_scenes((WIDTH, HEIGHT))[1])
    assert len(other) > 200
    assert len(other.matches) <= 1
    assert len(get_shifts(first, tracker.update(pan[1]))) > 0.85 * len(first)


def test_matches_link_consecutive_results(pan):
    tracker = create_tracker()
    tracker.update(pan[0])
    previous = tracker.update(pan[1])
    tracks = tracker.update(pan[2])
    rows0, rows1 = tracks.matches.indices.T
    np.testing.assert_array_equal(previous.ids[rows0], tracks.ids[rows1])
    np.testing.assert_array_equal(previous.ids[rows0], np.intersect1d(previous.ids, tracks.ids))
    np.testing.assert_array_equal(tracks.matches.points0, previous.points[rows0])
    np.testing.assert_array_equal(tracks.matches.points1, tracks.points[rows1])
    np.testing.assert_allclose(tracks.matches.homography().matrix[:2, 2], [-PAN_STEP_PX, 0], atol=0.1)


def test_descriptors_describe_the_tracked_points(pan):
    tracker = create_tracker()
    features = [tracker.update(frame) for frame in pan][-1].features
    expected = tracker.matcher.describe(pan[-1], features.keypoints, features.sizes)
    assert np.median((features.descriptors * expected.descriptors).sum(1)) > 0.95


def test_fixed_camera_keeps_its_tracks(pan):
    tracker = create_tracker()
    first, *_, last = (tracker.update(add_noise(pan[0], seed)) for seed in range(15))
    shifts = get_shifts(first, last)
    assert len(shifts) > 0.95 * len(first)
    assert np.percentile(np.abs(shifts), 95) < 0.2
    assert last.matches.homography() is not None


def test_tracks_keep_their_corner_of_a_checkerboard():
    board = cv2.GaussianBlur((np.indices((HEIGHT, 2 * WIDTH)) // 24).sum(0) % 2 * 160.0 + 40, (0, 0), 1)
    tracker = create_tracker()
    first, *_, last = (
        tracker.update(add_noise(board[:, PAN_STEP_PX * index :][:, :WIDTH], index)) for index in range(10)
    )
    errors = np.abs(get_shifts(first, last) - [-9 * PAN_STEP_PX, 0]).max(1)
    assert len(errors) > 0.7 * len(first)
    assert np.mean(errors < 1) > 0.9


def test_static_overlay_does_not_hold_back_the_scene(pan):
    tracker = create_tracker()
    first, *_, last = (tracker.update(draw_banner(frame)) for frame in pan[:8])
    is_scene = first.points[np.isin(first.ids, last.ids), 1] > BANNER_HEIGHT + 10
    errors = np.abs(get_shifts(first, last)[is_scene] - [-7 * PAN_STEP_PX, 0]).max(1)
    assert len(errors) > 100
    assert np.mean(errors < 1) > 0.95
    np.testing.assert_allclose(last.matches.homography().matrix[:2, 2], [-PAN_STEP_PX, 0], atol=0.5)


def test_new_tracks_fill_the_uncovered_part(pan):
    tracker = create_tracker()
    mask = np.zeros((HEIGHT, WIDTH), bool)
    mask[:, : WIDTH // 2] = True
    tracker.update(pan[0], mask)
    tracks = tracker.update(pan[1])
    assert np.mean(tracks.points[tracks.ages == 0, 0] > WIDTH // 2 - 10) > 0.8


def test_no_track_is_visible_on_the_mask(pan):
    tracker = create_tracker()
    mask = np.zeros((HEIGHT, WIDTH), np.uint8)
    mask[:, WIDTH // 2 :] = 1
    tracks = [tracker.update(frame, mask) for frame in pan[:4]][-1]
    assert len(tracks.matches) > 100
    assert tracks.points[:, 0].min() >= WIDTH // 2 - 0.5


def test_radius_bounds_the_motion(pan):
    tracker = create_tracker(radius=4)
    first = tracker.update(pan[0])
    assert np.abs(get_shifts(first, tracker.update(pan[1]))).max(initial=0) <= 4


@pytest.mark.parametrize("nan_rows", [slice(0), slice(None, None, 2), slice(None)])
def test_guess_bridges_a_jump_beyond_the_radius(pan, nan_rows):
    tracker = create_tracker(radius=5)
    first = tracker.update(pan[0])
    guess = first.points - [10 * PAN_STEP_PX, 0]
    in_view_count = np.count_nonzero(guess[:, 0] > 0)
    guess[nan_rows] = np.nan
    shifts = get_shifts(first, tracker.update(pan[10], guess=guess))
    assert np.count_nonzero(np.abs(shifts - [-10 * PAN_STEP_PX, 0]).max(1) < 0.5) > 0.9 * in_view_count


def test_points_are_in_image_pixels_when_frames_are_downscaled(pan):
    tracker = Tracker(get_matcher(max_keypoints=300, max_side=WIDTH))
    first, second = (tracker.update(cv2.resize(frame, None, fx=3, fy=3)) for frame in pan[:2])
    shifts = get_shifts(first, second)
    assert len(shifts) > 0.9 * len(first)
    np.testing.assert_allclose(np.median(shifts, axis=0), [-3 * PAN_STEP_PX, 0], atol=0.05)


def test_result_does_not_depend_on_threads_or_on_a_copy(pan):
    trackers = [Tracker(Matcher("fast", "cpu", 300, threads)) for threads in (1, 3)]
    for tracker in trackers:
        tracker.update(pan[0])
    trackers += [copy.deepcopy(trackers[0]), pickle.loads(pickle.dumps(trackers[0]))]
    expected, *others = ([tracker.update(frame) for frame in pan[1:5]][-1] for tracker in trackers)
    for actual in others:
        np.testing.assert_array_equal(actual.ids, expected.ids)
        np.testing.assert_array_equal(actual.points, expected.points)


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [({"radius": 0}, "radius"), ({"max_missed_frames": -1}, "max_missed_frames"), ({"matcher": "fast"}, "matcher")],
)
def test_invalid_option_is_named(options, expected_message):
    with pytest.raises(InputError, match=expected_message):
        Tracker(**options)


def test_rejected_update_leaves_the_tracks(pan):
    tracker = create_tracker(radius=10, max_missed_frames=0)
    first = tracker.update(pan[0])
    with pytest.raises(InputError, match="guess has 3 points"):
        tracker.update(pan[1], guess=first.points[:3])
    with pytest.raises(InputError, match="mask"):
        tracker.update(pan[1], mask=np.ones((5, 5)))
    with pytest.raises(InputError, match="radius is None"):
        create_tracker().update(pan[1], guess=first.points)
    assert len(tracker.update(pan[1]).matches) > 0.9 * len(first)


@given(generators, st.sampled_from([1, 7, 300]), st.sampled_from([None, 0.5, 1e30]))
def test_any_sequence_keeps_the_invariants_and_the_bounds(rng, max_keypoints, radius):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tracking, "load_core", partial(load_core, check_bounds=True))
        tracker = create_tracker(max_keypoints, radius=radius, max_missed_frames=int(rng.integers(4)))
    ages = {}
    for _ in range(6):
        height, width = rng.choice([1, 9, 31, 63, 64, 130], 2) if rng.random() < 0.4 else (96, 127)
        top, left = 200 + rng.integers(12, size=2)
        frame = np.rot90(load_scenes()[0][top : top + height, left : left + width], int(rng.random() < 0.2))
        mask = rng.random(frame.shape) < 0.8 if rng.random() < 0.3 else None
        guess = None
        if radius and tracker.last and rng.random() < 0.5:
            guess = tracker.last.points + rng.choice([0, np.nan, -50, 1e30], tracker.last.points.shape)
        tracks = tracker.update(frame, mask, guess)

        assert len(tracks) <= max_keypoints
        assert (np.diff(tracks.ids) > 0).all()
        assert ((tracks.points >= 0) & (tracks.points <= np.array(frame.shape[::-1]) - 1)).all()
        assert tracks.ages.tolist() == [ages.get(track_id, -1) + 1 for track_id in tracks.ids.tolist()]
        ages.update(zip(tracks.ids.tolist(), tracks.ages.tolist(), strict=True))
