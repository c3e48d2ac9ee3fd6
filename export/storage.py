"""The files in which a bundle stores its ONNX graphs."""

import copy
from collections.abc import Mapping

import onnx
from onnx.external_data_helper import set_external_data

from runtime.core.options import PRECISIONS

MAX_INLINE_BYTES = 2048  # larger tensors are stored as external data
ALIGNMENT_BYTES = 64

GraphIndex = dict[str, dict[str, list[str]]]  # as `Manifest.graphs`


def serialize_graphs(graphs: Mapping[str, Mapping[str, onnx.ModelProto]]) -> tuple[GraphIndex, dict[str, bytes]]:
    """Serialize graphs, with one external data file per precision. A graph that equals the FP32 one shares its file.

    Args:
        graphs: The graphs, by network name and then by precision.

    Returns:
        The manifest's index of the graphs, and the content of each file by its name.
    """
    index: GraphIndex = {}
    files = {}
    external_data = {precision: bytearray() for precision in PRECISIONS}
    for network_name, graphs_by_precision in graphs.items():
        file_names = index[network_name] = {}
        for precision in sorted(PRECISIONS, key=lambda precision: precision != "fp32"):
            graph = graphs_by_precision[precision]
            if precision != "fp32" and graph == graphs_by_precision["fp32"]:
                file_names[precision] = file_names["fp32"]
                continue
            graph_file_name = f"{network_name}.{precision}.onnx"
            data_file_name = f"{precision}.bin"
            graph = copy.deepcopy(graph)
            file_names[precision] = [graph_file_name]
            if _move_to_external_data(graph, data_file_name, external_data[precision]):
                file_names[precision].append(data_file_name)
                files[data_file_name] = bytes(external_data[precision])
            files[graph_file_name] = graph.SerializeToString()
    return index, files


def _move_to_external_data(graph: onnx.ModelProto, file_name: str, content: bytearray) -> bool:
    """Append the large tensors of `graph` to the `content` of a data file, and return whether there are any."""
    large_tensors = [tensor for tensor in graph.graph.initializer if len(tensor.raw_data) > MAX_INLINE_BYTES]
    for tensor in large_tensors:
        data = tensor.raw_data
        offset = content.find(data)  # a layer that a network applies twice is stored once
        if offset < 0 or offset % ALIGNMENT_BYTES:
            offset = len(content)
            content += data + bytes(-len(data) % ALIGNMENT_BYTES)
        set_external_data(tensor, file_name, offset, len(data))
        tensor.ClearField("raw_data")
    return bool(large_tensors)
