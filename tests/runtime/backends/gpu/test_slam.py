"""Tracker and KeyframeIndex on a GPU backend, whose features keep their frame on the device."""

import numpy as np

from runtime import KeyframeIndex, Matcher, Tracker


def test_tracks_follow_a_pan_and_find_their_keyframe(backend_name, photo):
    matcher = Matcher("fast", backend_name, 64)
    tracker = Tracker(matcher)
    first, second = (tracker.update(photo[200:296, left : left + 128]) for left in (200, 205))
    assert len(second.matches) > 0.8 * len(first) > 30
    np.testing.assert_allclose(np.median(second.matches.points1 - second.matches.points0, axis=0), [-5, 0], atol=0.05)

    index = KeyframeIndex(matcher)
    index.add("first", first.features)
    assert [result.key for result in index.query(second.features)] == ["first"]
