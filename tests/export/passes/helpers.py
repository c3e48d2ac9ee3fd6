"""Small hand-written graphs for the tests of the passes."""

import numpy as np
import onnx
from onnx import numpy_helper

from export.sessions import create_graph_session


def parse_graph(text, **weights):
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["" : 17]> graph {text}')
    model.graph.initializer.extend(numpy_helper.from_array(np.float32(value), name) for name, value in weights.items())
    return model


def run_graph(model, x):
    return create_graph_session(model).run(None, {"x": np.float32(x)})


def list_op_types(model):
    return [node.op_type for node in model.graph.node]
