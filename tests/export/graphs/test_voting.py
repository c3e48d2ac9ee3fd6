import torch
from hypothesis import given
from hypothesis import strategies as st

from export.graphs.voting import accumulate_votes_by_tile
from runtime.core.config import VotingHead
from tests.helpers.images import generators
from train.ops.heads import accumulate_votes


@given(generators, st.integers(9, 100), st.integers(9, 100))
def test_tiles_give_the_same_votes_as_the_scatter(rng, height, width):
    shape = (-(-height // 4), -(-width // 4))
    offsets = torch.from_numpy(rng.uniform(-31, 31, (2, *shape))).float()
    maps = torch.cat([offsets, torch.from_numpy(rng.random((1, *shape))).float()])
    actual = accumulate_votes_by_tile(maps, height, width, VotingHead())
    torch.testing.assert_close(actual, accumulate_votes(maps, height, width, VotingHead()), atol=1e-5, rtol=0)
