"""The extractor graph: one self-contained ONNX graph with fixed shapes, from an image to its features.

The stages around the networks are traced once, with each network's inputs as extra outputs and its outputs as extra
inputs. A bundle's network graphs are then connected to those by name. So any bundle can be exported, in any precision,
without its PyTorch classes.
"""

from collections.abc import Sequence

import onnx
import onnx_ir
import onnxscript.optimizer
import torch
from onnx import compose, helper
from torch import Tensor, nn

from export.graphs.tracing import export_graph, strip_metadata
from export.graphs.voting import accumulate_votes_by_tile
from export.sessions import create_graph_session
from runtime.bundle import Bundle
from runtime.core.config import CornerHead, ModelConfig, VotingHead
from runtime.errors import InputError
from train.ops.heads import ScoreMaps, apply_head, compute_corner_response
from train.ops.noise import compute_signal_mask
from train.ops.patches import build_pyramid, sample_patches
from train.ops.selection import (
    Detections,
    apply_offsets,
    concatenate_detections,
    find_local_maxima,
    gather_detections,
    take_detections,
)

PRECISIONS = ("fp32", "fp16")
INPUT_NAME = "image"
OUTPUT_NAMES = ("keypoints", "scores", "descriptors", "sizes", "angles", "count")
PADDING_COORDINATE = -1.0
REJECTED_SCORE = -1e30  # ranks below every local maximum
MAX_TOP_K = 3840  # TensorRT's limit


def export_extractor_graphs(bundle: Bundle, size: tuple[int, int], max_keypoints: int) -> dict[str, onnx.ModelProto]:
    """Export a bundle's extractor. docs/export.md describes the tensors.

    Args:
        bundle: The model.
        size: The width and height of the input image.
        max_keypoints: The number of rows of each output.

    Returns:
        The graph of each of `PRECISIONS`. In "fp16", only the networks' layers are FP16.

    Raises:
        InputError: `size` has no pixel inside the model's border, or has fewer pixels than `max_keypoints`.
    """
    width, height = size
    min_side = 2 * bundle.config.selection.border + 1
    if min(size) < min_side:
        raise InputError(f"size must be at least {min_side}x{min_side} for {bundle.name}, got {width}x{height}")
    if not 1 <= max_keypoints <= width * height:
        raise InputError(f"max_keypoints must be 1 to {width * height} at {width}x{height}, got {max_keypoints}")

    stages = _ExtractorStages(bundle.config, size, max_keypoints)
    network_inputs = {"descriptor/patches": torch.zeros(max_keypoints, len(bundle.config.pattern))}
    for level, shape in enumerate(stages.detector_shapes):
        network_inputs[f"detector{level}/frame"] = torch.zeros(1, 1, *shape)
    inputs = {INPUT_NAME: torch.zeros(1, 1, height, width)}
    for name, example in network_inputs.items():
        inputs |= _run_network(bundle, name, example)
    stages_graph = export_graph(
        stages,
        {name: (example, {}) for name, example in inputs.items()},
        {name: {} for name in (*OUTPUT_NAMES, *network_inputs)},
    )
    scopes = [name.partition("/")[0] for name in network_inputs]
    return {precision: _inline_networks(stages_graph, bundle, scopes, precision) for precision in PRECISIONS}


class _ExtractorStages(nn.Module):
    """Everything in `Reference.extract` except the networks, with fixed shapes."""

    def __init__(self, config: ModelConfig, size: tuple[int, int], max_keypoints: int) -> None:
        super().__init__()
        self.config = config
        self.max_keypoints = max_keypoints
        levels = range(len(config.selection.level_weights))
        shapes = [(-(-size[1] >> level), -(-size[0] >> level)) for level in levels]
        self.searched_shapes = [shape for shape in shapes if min(shape) > 2 * config.selection.border]
        self.detector_shapes = [] if isinstance(config.head, CornerHead) else self.searched_shapes
        self.eval()

    def forward(self, image: Tensor, *network_outputs: Tensor) -> tuple[Tensor, ...]:
        """Return the graph's outputs, then the descriptor's input, then the detector's input on each level.

        `network_outputs` are the descriptor's outputs, then the detector's output on each level.
        """
        config = self.config
        descriptor_output_count = len(network_outputs) - len(self.detector_shapes)
        descriptors, *offsets = network_outputs[:descriptor_output_count]
        levels = build_pyramid(image[0, 0].clamp(0, 255).round(), config.pattern)
        score_maps = self._detect(levels, network_outputs[descriptor_output_count:])
        detections = self._select_keypoints(score_maps, compute_signal_mask(levels))
        patches = sample_patches(levels, config.pattern, detections.points, detections.scales, detections.angles)
        points = apply_offsets(detections, offsets[0] if offsets else None, None)

        is_valid = detections.scores > REJECTED_SCORE
        features = [
            torch.where(is_valid[:, None], points, PADDING_COORDINATE),
            torch.where(is_valid, detections.scores, 0),
            torch.where(is_valid[:, None], descriptors, 0),
            torch.where(is_valid, detections.scales, 0),
            torch.where(is_valid, detections.angles, 0),
        ]
        count = is_valid.float().sum(0, keepdim=True).int()
        frames = [level[None, None] for level in levels[: len(self.detector_shapes)]]
        return *(values[None] for values in features), count, patches, *frames

    def _detect(self, levels: Sequence[Tensor], detector_outputs: Sequence[Tensor]) -> list[ScoreMaps]:
        head = self.config.head
        if isinstance(head, CornerHead):
            return [ScoreMaps(compute_corner_response(level)) for level in levels[: len(self.searched_shapes)]]
        outputs_and_shapes = zip(detector_outputs, self.detector_shapes, strict=True)
        if isinstance(head, VotingHead):
            return [ScoreMaps(accumulate_votes_by_tile(maps[0], *shape, head)) for maps, shape in outputs_and_shapes]
        return [apply_head(head, maps, shape) for maps, shape in outputs_and_shapes]

    def _select_keypoints(self, levels: Sequence[ScoreMaps], mask: Tensor) -> Detections:
        """Return exactly `max_keypoints` rows. Those that are not local maxima come last, with `REJECTED_SCORE`."""
        selection = self.config.selection
        level_detections = []
        for level, maps in enumerate(levels):
            is_maximum = find_local_maxima(maps.score, selection) & mask[:: 1 << level, :: 1 << level]
            scores = torch.where(is_maximum, maps.score * selection.level_weights[level], REJECTED_SCORE).flatten()
            top_scores, indices = select_top_k(scores, min(self.max_keypoints, len(scores)))
            # A rejected pixel may be on the edge, where it has no neighbors to read.
            is_valid = top_scores > REJECTED_SCORE
            detections = gather_detections(maps, level, torch.where(is_valid, indices, maps.score.shape[1] + 1))
            points = torch.where(is_valid[:, None], detections.points, 0)
            level_detections.append(detections._replace(points=points, scores=top_scores))
        if len(level_detections) == 1:
            return level_detections[0]
        detections = concatenate_detections(level_detections)
        return take_detections(detections, select_top_k(detections.scores, self.max_keypoints)[1])


def select_top_k(scores: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Compute `scores.topk(count)` in rounds of at most `MAX_TOP_K`.

    Args:
        scores: (N,) values, none below `REJECTED_SCORE`.
        count: The number of values, at most N.

    Returns:
        The highest values in descending order, and their indices.
    """
    values, indices = scores.topk(min(count, MAX_TOP_K))
    if count <= MAX_TOP_K:
        return values, indices
    remaining_scores = scores.scatter(0, indices, torch.full_like(values, 2 * REJECTED_SCORE))
    next_values, next_indices = select_top_k(remaining_scores, count - MAX_TOP_K)
    return torch.cat([values, next_values]), torch.cat([indices, next_indices])


def _load_network(bundle: Bundle, scope: str, precision: str) -> onnx.ModelProto:
    """Return the network of a scope such as "detector0", with the scope as a prefix of all its names."""
    graph_path = bundle.get_graph_path(scope.rstrip("0123456789"), precision)
    return compose.add_prefix(onnx.load(graph_path), f"{scope}/")


def _run_network(bundle: Bundle, input_name: str, example: Tensor) -> dict[str, Tensor]:
    """Return example outputs, by name, of the network that has the input `input_name`."""
    network = _load_network(bundle, input_name.partition("/")[0], "fp32")
    # Each output has as many rows as the input, so one row gives its shape.
    arrays = create_graph_session(network).run(None, {input_name: example[:1].numpy()})
    return {
        output.name: torch.zeros(len(example), *array.shape[1:])
        for output, array in zip(network.graph.output, arrays, strict=True)
    }


def _inline_networks(stages: onnx.ModelProto, bundle: Bundle, scopes: list[str], precision: str) -> onnx.ModelProto:
    graphs = [stages.graph, *(_load_network(bundle, scope, precision).graph for scope in scopes)]
    graph = helper.make_graph(
        [node for graph in graphs for node in graph.node],
        bundle.name,
        stages.graph.input[:1],
        stages.graph.output[: len(OUTPUT_NAMES)],
        [tensor for graph in graphs for tensor in graph.initializer],
    )
    model = onnx_ir.from_proto(helper.make_model(graph, opset_imports=stages.opset_import, producer_name="rfmatch"))
    model.graph.sort()
    onnxscript.optimizer.optimize(model)  # folds the networks' shape computations
    model_proto = strip_metadata(onnx_ir.to_proto(model))
    helper.set_model_props(model_proto, {"model": bundle.name, "weights": bundle.feature_id})
    return model_proto
