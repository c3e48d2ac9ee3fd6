import numpy as np
import pytest
import torch

from export.parity import ParityCheck
from runtime import InputError
from tests.export.helpers import create_parity_check, get_extractor_graphs, get_parity_check, list_failed_stages
from train.checkpoint import Checkpoint


def test_pretrained_models_are_served_as_pytorch_computes_them(model):
    check = get_parity_check(model)
    results = [*check.check_serving(), *check.check_matching()]
    assert {"detect fp32", "describe int8", "extract fp16", "match"} <= {result.stage for result in results}
    assert not list_failed_stages(results), [result for result in results if not result.passed]


@pytest.mark.parametrize(
    ("name", "network_name", "failing_stages", "passing_stages"),
    [
        ("fast", "descriptor", {"describe fp32", "descriptor graph fp32", "extractor graph fp16"}, {"detect fp32"}),
        ("vggdet", "detector", {"detect fp32", "extract fp32", "extractor graph fp32"}, {"describe fp32"}),
        ("spectral", "verifier", {"verify fp32"}, {"detect fp32", "describe fp32", "extractor graph fp32"}),
    ],
)
@torch.no_grad()
def test_the_check_names_the_stages_whose_weights_differ(name, network_name, failing_stages, passing_stages):
    model = Checkpoint.open(name).create_model()
    weight = next(model.get_submodule(network_name).parameters())
    weight += 0.5 * weight.std() * torch.randn(weight.shape, generator=torch.manual_seed(0))
    check = create_parity_check(name, model)
    failed_stages = list_failed_stages(
        [*check.check_serving(["fp32"]), *check.check_extractor_graphs(get_extractor_graphs(name))]
    )
    assert failing_stages <= failed_stages
    assert not passing_stages & failed_stages


def test_images_without_keypoints_are_rejected():
    with pytest.raises(InputError, match="image 0 has no keypoints"):
        ParityCheck("fast", images=np.zeros((2, 60, 80), np.uint8))
