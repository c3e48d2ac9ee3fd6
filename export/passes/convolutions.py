"""Merging of convolutions that read the same tensor, so that it is read once."""

import copy
from collections import defaultdict

import numpy as np
import onnx
from onnx import helper, numpy_helper

from export.passes.rebuild import rebuild_model


def merge_parallel_convolutions(model: onnx.ModelProto) -> onnx.ModelProto:
    """Replace ungrouped convolutions with one input, kernel shape and set of attributes by a Conv and a Split.

    Args:
        model: An FP32 graph. It is not modified.

    Returns:
        A graph that computes the same outputs.
    """
    weights = {tensor.name: numpy_helper.to_array(tensor) for tensor in model.graph.initializer}
    groups = defaultdict(list)  # each value holds convolutions that can be merged, or one other node
    for index, node in enumerate(model.graph.node):
        attributes = {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}
        if node.op_type == "Conv" and attributes.get("group", 1) == 1 and weights.keys() >= set(node.input[1:]):
            groups[repr((node.input[0], weights[node.input[1]].shape[1:], sorted(attributes.items())))].append(node)
        else:
            groups[str(index)].append(node)

    nodes = []
    for group in groups.values():  # in the order of their first nodes, which is topological
        if len(group) == 1:
            nodes.append(group[0])
            continue
        kernels = [weights[node.input[1]] for node in group]
        biases = [
            weights[node.input[2]] if len(node.input) > 2 else np.zeros(len(kernel), kernel.dtype)
            for node, kernel in zip(group, kernels, strict=True)
        ]
        name = f"{group[0].output[0]}/merged"
        weights[f"{name}/weight"] = np.concatenate(kernels)
        weights[f"{name}/bias"] = np.concatenate(biases)
        weights[f"{name}/split"] = np.array([len(kernel) for kernel in kernels], np.int64)
        convolution = copy.deepcopy(group[0])
        convolution.input[1:] = [f"{name}/weight", f"{name}/bias"]
        convolution.output[:] = [name]
        nodes.append(convolution)
        nodes.append(helper.make_node("Split", [name, f"{name}/split"], [node.output[0] for node in group], axis=1))
    return rebuild_model(model, nodes, weights)
