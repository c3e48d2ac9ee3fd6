"""The pretrained networks as PyTorch modules."""

import numpy as np
import pytest
import torch

from runtime.errors import ModelError
from tests.helpers.images import get_matcher
from train.pretrained import load_network


@pytest.fixture
def frame(photo):
    return torch.tensor(photo[160:256, 240:368]).float()[None, None]


@torch.no_grad()
def test_detectors_have_documented_outputs(frame):
    assert load_network("rfnet", "detector")(frame).shape == (1, 31, 96, 128)
    assert load_network("vggdet", "detector")(100 * torch.log1p(frame / 25)).shape == (1, 3, 24, 32)


@torch.no_grad()
def test_rfnet_descriptor_tolerates_one_pixel_shift(frame):
    patches = torch.stack([frame[0, 0, 30:62, x : x + 32] for x in (10, 11, 80)])
    patches = (patches - patches.mean((1, 2), keepdim=True)) / patches.std((1, 2), keepdim=True)
    (descriptors,) = load_network("rfnet", "descriptor")(patches)
    same, shifted, different = descriptors @ descriptors[0]
    assert same == pytest.approx(1, abs=1e-5)
    assert shifted > different + 0.2


@torch.no_grad()
def test_afdnet_equals_served_verifier(photo):
    patches0 = np.stack([photo[200:264, x : x + 64] for x in (200, 400)])
    patches1 = np.stack([255 - patches0[0], photo[50:114, 60:124]])
    actual = load_network("spectral", "verifier")(torch.tensor(patches0), torch.tensor(patches1))
    expected = get_matcher("spectral", precision="fp32").score_patches(patches0, patches1)
    np.testing.assert_allclose(actual, expected, atol=1e-3)
    assert actual[0] > 0.5 > actual[1]


def test_absent_network_is_rejected():
    with pytest.raises(ModelError, match="has no network 'detector'; it has descriptor"):
        load_network("fast", "detector")
