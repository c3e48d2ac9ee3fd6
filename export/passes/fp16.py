"""Conversion of an FP32 network to FP16. Inputs, outputs, normalizations and sums of squares stay in FP32."""

import copy

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from export.passes.rebuild import rebuild_model

FP16_OPS = {"Conv", "Gemm"}  # always run in FP16
# These run in FP16 if their data inputs exist only in FP16. They cannot overflow.
TYPE_PRESERVING_OPS = {
    "Abs",
    "Concat",
    "Flatten",
    "Gather",
    "HardSwish",
    "LeakyRelu",
    "MaxPool",
    "Relu",
    "Reshape",
    "Slice",
    "Split",
    "Transpose",
}
FP16_SUFFIX = "/fp16"


def convert_to_fp16(model: onnx.ModelProto) -> onnx.ModelProto:
    """Run the convolutions and dense layers in FP16, with a Cast wherever a node needs the other type.

    Args:
        model: An FP32 graph. It is not modified.

    Returns:
        A graph with the same inputs and outputs, whose types are explicit, as a strongly typed engine requires.
    """
    nodes: list[onnx.NodeProto] = []
    weights = {tensor.name: numpy_helper.to_array(tensor) for tensor in model.graph.initializer}
    fp16_names: set[str] = set()  # the tensors that exist so far in each type, by their names in `model`
    fp32_names = {value.name for value in model.graph.input} | weights.keys()

    def require_fp16(name: str) -> str:
        if name in weights:
            weights[name + FP16_SUFFIX] = weights[name].astype(np.float16)
        elif name not in fp16_names:
            nodes.append(helper.make_node("Cast", [name], [name + FP16_SUFFIX], to=TensorProto.FLOAT16))
        fp16_names.add(name)
        return name + FP16_SUFFIX

    def require_fp32(name: str) -> None:
        if name in fp16_names and name not in fp32_names:
            nodes.append(helper.make_node("Cast", [name + FP16_SUFFIX], [name], to=TensorProto.FLOAT))
            fp32_names.add(name)

    for node in copy.deepcopy(model.graph).node:
        data_names = node.input[:] if node.op_type in (*FP16_OPS, "Concat") else node.input[:1]
        follows_fp16 = node.op_type in TYPE_PRESERVING_OPS and fp16_names - fp32_names >= set(data_names)
        if node.op_type in FP16_OPS or follows_fp16:
            node.input[: len(data_names)] = [require_fp16(name) for name in data_names]
            fp16_names.update(node.output)
            node.output[:] = [name + FP16_SUFFIX for name in node.output]
        else:
            for name in node.input:
                require_fp32(name)
            fp32_names.update(node.output)
        nodes.append(node)
    for output in model.graph.output:
        require_fp32(output.name)
    return rebuild_model(model, nodes, weights)
