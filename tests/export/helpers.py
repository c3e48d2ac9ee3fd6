"""Results that several tests share, because `torch.export` takes seconds per graph."""

from functools import cache

from export.graphs.extractor import export_extractor_graphs
from export.parity import MAX_KEYPOINTS, ParityCheck
from runtime.bundle import Bundle
from tests.helpers.images import load_stereo_pair

IMAGE_SIZE = (255, 173)  # odd, so that each pyramid level rounds its size


def create_parity_check(bundle_path, model=None):
    width, height = IMAGE_SIZE
    crops = [gray[100 : 100 + height, 150 : 150 + width] for gray in load_stereo_pair((560, 378))]
    return ParityCheck(bundle_path, model, crops)


@cache
def get_parity_check(model):
    return create_parity_check(model)


@cache
def get_extractor_graphs(model):
    return export_extractor_graphs(Bundle.open(model), IMAGE_SIZE, MAX_KEYPOINTS)


def list_failed_stages(results):
    return {result.stage for result in results if not result.passed}
