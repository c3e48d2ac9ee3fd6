"""The invariances and options of the networks."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from train.networks.afdnet import AfdNet
from train.networks.polar import SMALL
from train.networks.rfnet import RfDet
from train.networks.vggdet import VggDet


@given(st.integers(0, 7))
@torch.no_grad()
def test_rotation_shifts_polar_descriptor_and_rotates_offset(sector):
    torch.manual_seed(sector)
    network = SMALL.create_network().eval()
    network.offset.weight.normal_(0, 0.1)
    patches = torch.randn(3, 288)
    descriptors, offsets = network(patches)
    rotated_descriptors, rotated_offsets = network(patches.roll(36 * sector, 1))
    torch.testing.assert_close(rotated_descriptors, descriptors.roll(16 * sector, 1))
    expected_offsets = torch.view_as_complex(offsets) * 1j ** (sector / 2)
    torch.testing.assert_close(torch.view_as_complex(rotated_offsets), expected_offsets)


@torch.no_grad()
def test_vggdet_convolutional_pass_equals_sliding_window():
    network = VggDet().eval()
    frame = torch.rand(1, 1, 61, 70) * 255
    maps = network(frame)
    assert maps.shape == (1, 3, 16, 18)
    window = frame[..., 8:40, 20:52]  # centered on (35.5, 23.5)
    torch.testing.assert_close(maps[:, :2, 6, 9], network.predict_windows(window)[0].flatten(1))


@torch.no_grad()
def test_vggdet_gives_flat_regions_no_vote():
    frame = torch.full((1, 1, 32, 64), 100.0)
    frame[..., 32:] += torch.rand(32, 32) * 50
    weights = VggDet(32, uses_mish=False, has_confidence=True).eval()(frame)[0, 2]
    assert not weights[:, :7].any()
    assert weights[:, 9:].all()


@pytest.mark.parametrize("is_oriented", [False, True])
@torch.no_grad()
def test_rfdet_predicts_sines_only_if_oriented(is_oriented):
    maps = RfDet(4, is_oriented)(torch.rand(1, 1, 20, 20))
    assert maps.shape == (1, 13, 20, 20)
    assert maps[0, 8:12].any() == is_oriented


@pytest.mark.parametrize("shape", [(20, 24), (21, 25)])
@torch.no_grad()
def test_strided_rfdet_is_centered_on_the_frame(shape):
    network = RfDet(3, is_oriented=True, stride=2)
    for layer in network.layers:
        layer.features[0].weight += layer.features[0].weight.flip(2, 3)
    frame = torch.rand(1, 1, *shape) * 255
    maps = network(frame)
    assert maps.shape == (1, 10, *shape)
    torch.testing.assert_close(network(frame.flip(2, 3)), maps.flip(2, 3), atol=0.01, rtol=0)


@pytest.mark.parametrize("depth", [1, 3, 5])
@torch.no_grad()
def test_afdnet_is_symmetric(depth):
    network = AfdNet(depth).eval()
    patches0, patches1 = torch.rand(2, 2, 4096) * 255
    assert len(network.compute_features(patches0)) == depth
    torch.testing.assert_close(network(patches0, patches1), network(patches1, patches0))
