"""The ONNX graph of XFeat's sparse extractor, a baseline of the benchmarks."""

from pathlib import Path
from pickle import UnpicklingError

import onnx
import torch
from kornia.feature import XFeatModel
from torch import Tensor, nn
from torch.nn import functional as F

from export.graphs.tracing import export_graph
from runtime.errors import InputError

DETECTION_THRESHOLD = 0.05  # the default of XFeat's authors
NMS_WINDOW_SIZE = 5
CELL_SIZE = 8  # the side of the pixel block that one position of the network's outputs covers
VARIANCE_EPSILON = 1e-5 * 255**2  # that of the network's instance norm, in gray levels


def export_xfeat_graph(weights_path: Path) -> onnx.ModelProto:
    """Export XFeat. Descriptors are sampled bilinearly, which is faster than the authors' bicubic sampling.

    Args:
        weights_path: The file of a state dict of kornia's `XFeatModel`.

    Returns:
        A graph from "frame", an (H, W) uint8 image whose sides are multiples of 32, and "limit", the int64 maximum
        number of keypoints, to (N, 2) "keypoints" and (N, 64) "descriptors".

    Raises:
        InputError: the file does not hold those weights.
    """
    network = XFeatModel()
    try:
        network.load_state_dict(torch.load(weights_path, "cpu", weights_only=True))
    except (OSError, EOFError, RuntimeError, TypeError, UnpicklingError) as error:
        raise InputError(f"{weights_path} does not hold XFeat's weights") from error
    inputs = {
        "frame": (torch.zeros(96, 128, dtype=torch.uint8), {0: "height", 1: "width"}),
        "limit": (torch.tensor(8), {}),
    }
    outputs = {"keypoints": {0: "count"}, "descriptors": {0: "count"}}
    return export_graph(_XFeatExtractor(network).eval(), inputs, outputs)


class _XFeatExtractor(nn.Module):
    def __init__(self, network: XFeatModel) -> None:
        super().__init__()
        # `forward` normalizes the image, and `pixel_unshuffle` equals the unfolding and exports for any size.
        network.register_module("norm", nn.Identity())
        vars(network)["_unfold2d"] = lambda x, ws: F.pixel_unshuffle(x, ws)
        self.network = network

    def forward(self, frame: Tensor, limit: Tensor) -> tuple[Tensor, Tensor]:
        height, width = frame.shape
        centered = frame.float() - frame.float().mean()
        normalized = centered / (centered.square().mean() + VARIANCE_EPSILON).sqrt()
        dense_descriptors, logits, reliability = self.network(normalized[None, None])
        heatmap = F.pixel_shuffle(logits.softmax(1)[:, : CELL_SIZE**2], CELL_SIZE)
        window_maxima = F.max_pool2d(heatmap, NMS_WINDOW_SIZE, 1, NMS_WINDOW_SIZE // 2)
        indices = (heatmap == window_maxima.clamp(min=DETECTION_THRESHOLD)).flatten().nonzero()[:, 0]
        rows = indices.div(width, rounding_mode="floor")
        points = torch.stack([indices - rows * width, rows], 1).float()
        grid = torch.stack([points[:, 0] / (width - 1), points[:, 1] / (height - 1)], 1) * 2 - 1
        reliabilities = F.grid_sample(reliability, grid[None, None], align_corners=False)[0, 0, 0]
        scores = heatmap.flatten()[indices] * reliabilities
        keypoint_count = torch.sym_min(limit.item(), scores.shape[0])
        top_indices = scores.topk(keypoint_count).indices  # type: ignore[arg-type]
        sampled = F.grid_sample(F.normalize(dense_descriptors), grid[top_indices][None, None], align_corners=False)
        return points[top_indices], F.normalize(sampled[0, :, 0].T)
