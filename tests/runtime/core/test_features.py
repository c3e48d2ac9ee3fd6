from dataclasses import replace

import numpy as np
import pytest

from runtime import Features, InputError


@pytest.mark.parametrize("frame", [np.zeros((3, 3)), np.zeros((3, 3, 3), np.uint8), np.zeros((0, 3), np.uint8)])
def test_invalid_frame_is_rejected(matcher, photo, frame):
    with pytest.raises(InputError, match="frame must be"):
        replace(matcher.extract(photo), frame=frame)


def test_concatenate_keeps_the_order_and_drops_the_frame(matcher, photo):
    features = matcher.extract(photo)
    joined = Features.concatenate([features.take(slice(10)), features.take(slice(10, None))])
    np.testing.assert_array_equal(joined.descriptors, features.descriptors)
    assert joined.frame is None


@pytest.mark.parametrize("feature_sets", [[], [np.zeros((4, 128))]])
def test_concatenate_requires_features(feature_sets):
    with pytest.raises(InputError, match="one or more Features"):
        Features.concatenate(feature_sets)
