"""Static quantization of an FP32 network for ONNX Runtime's CPU provider. Inputs and outputs stay in FP32.

Activations stay in uint8 from layer to layer. Their scales are static, so that no result depends on its batch. Weights
have 7 bits, so that the 16-bit intermediate sums of x86 processors without VNNI cannot saturate.
"""

import copy
from collections import defaultdict
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import helper, numpy_helper

from export.passes.rebuild import rebuild_model
from export.sessions import FeedDict, create_graph_session

MAX_WEIGHT = 63
MAX_BIAS = 1e9  # leaves room in int32 for the sum of products
LAYER_OPS = {"Conv", "Gemm"}
DATA_MOVEMENT_OPS = {"Concat", "Flatten", "Identity", "Reshape", "Slice", "Transpose"}
MICROSOFT_OPSET = helper.make_opsetid("com.microsoft", 1)  # has QGemm


class QuantizedTensor(NamedTuple):
    """A uint8 tensor that represents (value - `zero_point`) x `scale`."""

    name: str
    scale: float
    zero_point: int


class _Statistics(NamedTuple):
    ranges: dict[str, tuple[float, float]]  # the minimum and maximum of each tensor, extended to include 0
    channel_means: dict[str, np.ndarray]  # of each tensor that a layer reads


def quantize_to_int8(model: onnx.ModelProto, feeds: Iterable[FeedDict]) -> onnx.ModelProto:
    """Quantize the convolutions and dense layers that have constant weights.

    Args:
        model: An FP32 graph. It is not modified.
        feeds: Calibration inputs. An activation beyond their range saturates.

    Returns:
        A graph with the same inputs and outputs.
    """
    quantized_model = _Quantizer(model, _calibrate(model, feeds)).rewrite_model()
    quantized_model.opset_import.append(MICROSOFT_OPSET)
    return quantized_model


def _calibrate(model: onnx.ModelProto, feeds: Iterable[FeedDict]) -> _Statistics:
    probe = copy.deepcopy(model)
    names = [name for node in model.graph.node if node.op_type != "Constant" for name in node.output if name]
    probe.graph.ClearField("output")
    probe.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    session = create_graph_session(probe)
    ranges: dict[str, tuple[float, float]] = defaultdict(lambda: (0.0, 1e-6))
    means: dict[str, list[np.ndarray]] = {node.input[0]: [] for node in model.graph.node if node.op_type in LAYER_OPS}
    for feed in feeds:
        for name, values in [*feed.items(), *zip(names, session.run(names, feed), strict=True)]:
            minimum, maximum = ranges[name]
            ranges[name] = float(values.min(initial=minimum)), float(values.max(initial=maximum))
            if name in means:
                means[name].append(values.mean((0, *range(2, values.ndim))))
    return _Statistics(ranges, {name: np.mean(feed_means, 0) for name, feed_means in means.items()})


class _Quantizer:
    """Rewrites the nodes in order. A tensor is converted only where a node needs it in the other type."""

    def __init__(self, model: onnx.ModelProto, statistics: _Statistics) -> None:
        self._model = model
        self._statistics = statistics
        self._weights = {tensor.name: numpy_helper.to_array(tensor) for tensor in model.graph.initializer}
        self._consumers = defaultdict(list)
        for node in model.graph.node:
            for name in node.input:
                self._consumers[name].append(node)
        self._nodes: list[onnx.NodeProto] = []
        # The tensors that exist so far in each type, by their names in `model`.
        self._fp32_names = {value.name for value in model.graph.input} | self._weights.keys()
        self._quantized: dict[str, QuantizedTensor] = {}

    def rewrite_model(self) -> onnx.ModelProto:
        for node in self._model.graph.node:
            if node.output[0] in self._quantized:  # a Relu that its layer has absorbed
                continue
            if self._is_quantizable_layer(node):
                self._add_quantized_layer(node)
            elif self._moves_quantized_data(node):
                self._add_data_movement(node)
            else:
                self._dequantize(node.input)
                self._nodes.append(node)
                self._fp32_names.update(node.output)
        self._dequantize(value.name for value in self._model.graph.output)
        return rebuild_model(self._model, self._nodes, self._weights)

    def _is_quantizable_layer(self, node: onnx.NodeProto) -> bool:
        if node.op_type not in LAYER_OPS or not self._weights.keys() >= set(node.input[1:]):
            return False
        attributes = {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}
        if node.op_type == "Gemm":  # only the form of `nn.Linear`
            defaults = {"alpha": 1, "beta": 1, "transA": 0, "transB": 0}
            return defaults | attributes == defaults | {"transB": 1}
        return attributes.get("group", 1) == 1

    def _add_quantized_layer(self, node: onnx.NodeProto) -> None:
        source = self._quantize(node.input[0])
        weight = self._weights[node.input[1]]
        weight_scales = np.maximum(np.abs(weight).reshape(len(weight), -1).max(1), 1e-8) / MAX_WEIGHT
        weight_steps = weight_scales.reshape(-1, *[1] * (weight.ndim - 1))
        quantized_weight = np.rint(weight / weight_steps).astype(np.int8)
        # The bias compensates for the mean error that rounding the weights causes in each output channel.
        rounding_errors = (weight - quantized_weight * weight_steps).reshape(*weight.shape[:2], -1).sum(2)
        bias = rounding_errors @ self._statistics.channel_means[node.input[0]]
        if len(node.input) > 2:
            bias = bias + self._weights[node.input[2]]
        quantized_bias = np.rint(bias / (weight_scales * source.scale)).clip(-MAX_BIAS, MAX_BIAS).astype(np.int32)
        bias_name = self._add_constant(quantized_bias)
        operands = [
            source.name,
            *self._add_quantization_params(source),
            self._add_constant(quantized_weight),
            self._add_constant(weight_scales.astype(np.float32)),
            self._add_constant(np.zeros(len(weight), np.int8)),
        ]

        # Saturation at a zero point of 0 applies a Relu.
        output_name = node.output[0]
        consumers = self._consumers[output_name]
        is_graph_output = any(value.name == output_name for value in self._model.graph.output)
        absorbs_relu = [consumer.op_type for consumer in consumers] == ["Relu"] and not is_graph_output
        if node.op_type == "Gemm" and not absorbs_relu:
            self._add_node("QGemm", [*operands, bias_name], output_name, domain=MICROSOFT_OPSET.domain, transB=1)
            self._fp32_names.add(output_name)
            return
        if absorbs_relu:
            output_name = consumers[0].output[0]
        output = self._compute_quantization_params(output_name)
        output_params = self._add_quantization_params(output)
        if node.op_type == "Gemm":
            inputs = [*operands, bias_name, *output_params]
            self._add_node("QGemm", inputs, output.name, domain=MICROSOFT_OPSET.domain, transB=1)
        else:
            self._add_node("QLinearConv", [*operands, *output_params, bias_name], output.name)
            self._nodes[-1].attribute.extend(node.attribute)
        self._quantized[output_name] = output

    def _moves_quantized_data(self, node: onnx.NodeProto) -> bool:
        """Return whether `node` only moves data that exists in uint8 alone, with one scale and zero point."""
        data_names = _get_data_inputs(node)
        if node.op_type not in DATA_MOVEMENT_OPS or self._fp32_names.intersection(data_names):
            return False
        return len({self._quantized[name][1:] for name in data_names}) == 1

    def _add_data_movement(self, node: onnx.NodeProto) -> None:
        sources = [self._quantized[name] for name in _get_data_inputs(node)]
        output = sources[0]._replace(name=f"{node.output[0]}/uint8")
        self._add_node(node.op_type, [*(source.name for source in sources), *node.input[len(sources) :]], output.name)
        self._nodes[-1].attribute.extend(node.attribute)
        self._quantized[node.output[0]] = output

    def _quantize(self, name: str) -> QuantizedTensor:
        if name not in self._quantized:
            tensor = self._compute_quantization_params(name)
            self._add_node("QuantizeLinear", [name, *self._add_quantization_params(tensor)], tensor.name)
            self._quantized[name] = tensor
        return self._quantized[name]

    def _dequantize(self, names: Iterable[str]) -> None:
        for name in names:
            if name and name not in self._fp32_names:
                tensor = self._quantized[name]
                self._add_node("DequantizeLinear", [tensor.name, *self._add_quantization_params(tensor)], name)
                self._fp32_names.add(name)

    def _compute_quantization_params(self, name: str) -> QuantizedTensor:
        minimum, maximum = self._statistics.ranges[name]
        scale = (maximum - minimum) / 255
        return QuantizedTensor(f"{name}/uint8", scale, round(-minimum / scale))

    def _add_quantization_params(self, tensor: QuantizedTensor) -> list[str]:
        scale_name = self._add_constant(np.array(tensor.scale, np.float32))
        zero_point_name = self._add_constant(np.array(tensor.zero_point, np.uint8))
        return [scale_name, zero_point_name]

    def _add_constant(self, array: np.ndarray) -> str:
        name = f"int8/{len(self._weights)}"
        self._weights[name] = array
        return name

    def _add_node(self, op_type: str, inputs: list[str], output: str, **attributes: Any) -> None:
        self._nodes.append(helper.make_node(op_type, inputs, [output], **attributes))


def _get_data_inputs(node: onnx.NodeProto) -> list[str]:
    """Return the inputs of a data movement node that are not shapes or indices."""
    return node.input[:] if node.op_type == "Concat" else node.input[:1]
