"""The ONNX graphs of a model's networks, in each precision."""

import logging
from collections.abc import Sequence

import numpy as np
import onnx
import torch
from torch import nn

from export.graphs.fusion import fuse_for_inference
from export.graphs.tracing import export_graph
from export.passes.convolutions import merge_parallel_convolutions
from export.passes.fp16 import convert_to_fp16
from export.passes.int8 import quantize_to_int8
from export.sessions import FeedDict, create_graph_session
from runtime.core.tolerances import TOLERANCES
from runtime.evaluation.parity import compute_cosine_error
from train.networks.polar import PolarNet

INPUT_NAMES = {"detector": ["frame"], "descriptor": ["patches"], "verifier": ["first", "second"]}
OUTPUT_NAMES = {"detector": ["maps"], "descriptor": ["descriptors", "offsets"], "verifier": ["probabilities"]}
BATCH_AXES = {0: "count"}
FRAME_AXES = {2: "height", 3: "width"}
MAP_AXES = {2: "rows", 3: "columns"}

logger = logging.getLogger(__name__)


@torch.no_grad()
def export_network(network_name: str, network: nn.Module, feeds: Sequence[FeedDict]) -> dict[str, onnx.ModelProto]:
    """Export one network.

    Three kinds of network use their FP32 graph for int8: a detector, whose local maxima move with any rounding; a
    polar descriptor, which the CPU core quantizes itself; and a descriptor that int8 would make fail the parity check.

    Args:
        network_name: "detector", "descriptor" or "verifier".
        network: The network.
        feeds: Calibration data, which sets the int8 scales.

    Returns:
        The graph of each precision. Inputs and outputs are FP32 in all of them.

    Raises:
        ModelError: the network cannot be exported.
    """
    feeds = [{name: feed[name] for name in INPUT_NAMES[network_name]} for feed in feeds]
    is_detector = network_name == "detector"
    examples = {name: torch.from_numpy(array) for name, array in feeds[0].items()}
    example_outputs = network(*examples.values())
    output_count = len(example_outputs) if isinstance(example_outputs, tuple) else 1
    graph = export_graph(
        fuse_for_inference(network),
        {name: (example, FRAME_AXES if is_detector else BATCH_AXES) for name, example in examples.items()},
        dict.fromkeys(OUTPUT_NAMES[network_name][:output_count], MAP_AXES if is_detector else BATCH_AXES),
    )
    graph = merge_parallel_convolutions(graph)
    graphs = {"fp32": graph, "fp16": convert_to_fp16(graph), "int8": graph}
    if not is_detector and not isinstance(network, PolarNet):
        quantized_graph = quantize_to_int8(graph, feeds)
        if network_name == "verifier" or _is_accurate(quantized_graph, graph, feeds):
            graphs["int8"] = quantized_graph
    return graphs


def _is_accurate(quantized_graph: onnx.ModelProto, graph: onnx.ModelProto, feeds: Sequence[FeedDict]) -> bool:
    """Return whether a quantized descriptor is within the tolerance of int8 on the calibration data."""
    descriptors = []
    for session in map(create_graph_session, (quantized_graph, graph)):
        descriptors.append(np.concatenate([session.run(["descriptors"], feed)[0] for feed in feeds]))
    error = compute_cosine_error(descriptors[0], descriptors[1])
    if error <= TOLERANCES["int8"].descriptors:
        return True
    logger.warning("the descriptor stays in FP32 for precision='int8', because 1 - cosine would reach %.2g", error)
    return False
