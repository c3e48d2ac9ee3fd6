"""Conversion from opset 18, the lowest that `torch.onnx` writes, to opset 17.

ONNX's own version converter has no adapter for Split, which every `chunk` and `split` produces.
"""

import copy

import numpy as np
import onnx
from onnx import helper, numpy_helper

from export.passes.rebuild import rebuild_model

SOURCE_OPSET_VERSION = 18
OPSET_VERSION = 17  # TensorRT 10.3 and ONNX Runtime 1.19 read it

# The attributes that opset 18 added, with the values that give the behavior of opset 17.
ADDED_ATTRIBUTES = {"antialias": 0, "keep_aspect_ratio_policy": b"stretch", "noop_with_empty_axes": 0}


def downgrade_opset(model: onnx.ModelProto) -> onnx.ModelProto:
    """Convert a graph to `OPSET_VERSION`.

    Args:
        model: A graph of `SOURCE_OPSET_VERSION`, with its inferred shapes. It is not modified.

    Returns:
        A graph that computes the same outputs.

    Raises:
        onnx.checker.ValidationError: a node has no equivalent in `OPSET_VERSION`.
    """
    model = copy.deepcopy(model)
    graph = model.graph
    weights = {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}
    shapes = {value.name: value.type.tensor_type.shape.dim for value in (*graph.value_info, *graph.output)}
    for node in graph.node:
        attributes = {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}
        attributes = {name: value for name, value in attributes.items() if ADDED_ATTRIBUTES.get(name) != value}
        has_axes_input = node.op_type.startswith("Reduce") and len(node.input) == 2
        if has_axes_input and node.op_type != "ReduceSum" and node.input[1] in weights:
            attributes["axes"] = weights[node.input.pop()].ravel().tolist()
        if attributes.pop("num_outputs", None):
            # Without sizes, a Split of opset 17 makes equal parts. A dynamic size has the value 0.
            sizes = [shapes[name][attributes.get("axis", 0)].dim_value for name in node.output if name in shapes]
            if len(sizes) == len(node.output) and all(sizes):
                node.input.append(f"{node.output[0]}/sizes")
                weights[node.input[1]] = np.array(sizes, np.int64)
        node.ClearField("attribute")
        node.attribute.extend(helper.make_attribute(name, value) for name, value in attributes.items())
    converted_model = rebuild_model(model, graph.node, weights)
    for opset in converted_model.opset_import:
        if not opset.domain:
            opset.version = OPSET_VERSION
    onnx.checker.check_model(converted_model)
    return converted_model
