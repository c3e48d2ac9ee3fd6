"""Assembly of the result of a pass."""

from collections.abc import Mapping, Sequence

import numpy as np
import onnx
from onnx import helper, numpy_helper


def rebuild_model(
    model: onnx.ModelProto, nodes: Sequence[onnx.NodeProto], weights: Mapping[str, np.ndarray]
) -> onnx.ModelProto:
    """Create a graph with the interface and versions of another.

    Args:
        model: Gives the inputs, the outputs, the opsets and the IR version.
        nodes: The new nodes, in topological order.
        weights: The initializers, by name. Those that no node reads are left out.

    Returns:
        The new graph.
    """
    used_names = {name for node in nodes for name in node.input}
    initializers = [numpy_helper.from_array(array, name) for name, array in weights.items() if name in used_names]
    graph = helper.make_graph(nodes, model.graph.name, model.graph.input, model.graph.output, initializers)
    return helper.make_model(graph, opset_imports=model.opset_import, ir_version=model.ir_version)
