"""Conversion of a PyTorch module to an ONNX graph, through `torch.export`."""

import logging
from collections.abc import Mapping
from typing import Any

import onnx
import torch
from torch import Tensor, nn
from torch.export import Dim

from export.passes.opset import OPSET_VERSION, SOURCE_OPSET_VERSION, downgrade_opset
from runtime.errors import ModelError

IR_VERSION = 8

DynamicAxes = Mapping[int, str]  # the name of each axis whose length varies

# The exporter logs a warning for each torchvision operator if that package is absent. No graph uses one.
logging.getLogger("torch.onnx._internal.exporter._registration").addFilter(
    lambda record: "torchvision" not in record.getMessage()
)


def export_graph(
    module: nn.Module, inputs: Mapping[str, tuple[Tensor, DynamicAxes]], outputs: Mapping[str, DynamicAxes]
) -> onnx.ModelProto:
    """Convert a module to ONNX.

    Args:
        module: A module in evaluation mode.
        inputs: By name, an example of each argument and its dynamic axes. A dynamic axis has a length above 1.
        outputs: By name, the dynamic axes of each result.

    Returns:
        A graph of opset `OPSET_VERSION`, with no source paths or other metadata.

    Raises:
        ModelError: the module cannot be expressed in that opset.
    """
    examples = tuple(example for example, _ in inputs.values())
    dynamic_shapes = torch.export.ShapesCollection()
    for example, axes in inputs.values():
        dynamic_shapes[example] = dict.fromkeys(axes, Dim.DYNAMIC)
    try:
        with torch.no_grad():
            program = torch.export.export(module, examples, dynamic_shapes=dynamic_shapes, strict=False)
        onnx_program = torch.onnx.export(
            program,
            input_names=list(inputs),
            output_names=list(outputs),
            opset_version=SOURCE_OPSET_VERSION,
            verbose=False,
        )
        assert onnx_program is not None
        model = downgrade_opset(onnx_program.model_proto)
    except (RuntimeError, ValueError, onnx.checker.ValidationError) as error:
        cause = str(error.__cause__ or error).strip().splitlines()[0]
        raise ModelError(f"cannot export {type(module).__name__} to ONNX opset {OPSET_VERSION}: {cause}") from error

    axes_by_name = {name: axes for name, (_, axes) in inputs.items()} | dict(outputs)
    for value in (*model.graph.input, *model.graph.output):
        for axis, axis_name in axes_by_name[value.name].items():
            value.type.tensor_type.shape.dim[axis].dim_param = axis_name
    return strip_metadata(model)


def strip_metadata(model: onnx.ModelProto) -> onnx.ModelProto:
    """Remove stack traces and inferred shapes from a graph, in place, and set its IR version.

    Args:
        model: The graph.

    Returns:
        `model`.
    """
    graph = model.graph
    graph.ClearField("value_info")
    messages: list[Any] = [model, graph, *graph.node, *graph.input, *graph.output, *graph.initializer]
    for message in messages:
        message.ClearField("metadata_props")
        message.ClearField("doc_string")
    model.ir_version = IR_VERSION
    return model
