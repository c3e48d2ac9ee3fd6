import numpy as np
import onnx
import pytest
from onnx import numpy_helper

from export.passes.opset import downgrade_opset
from tests.export.passes.helpers import run_graph


def parse_opset_18(text):
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["" : 18]> graph {text}')
    model.graph.initializer.append(numpy_helper.from_array(np.array([1], np.int64), "axes"))
    return onnx.shape_inference.infer_shapes(model)


def test_reductions_and_uneven_splits_keep_their_results():
    model = parse_opset_18(
        """(float[1,5] x) => (float[1,1] mean, float[1,1] sum) {
            a, b = Split <axis = 1, num_outputs = 2> (x)
            mean = ReduceMean <noop_with_empty_axes = 0> (a, axes)  sum = ReduceSum(b, axes)
        }"""
    )
    converted = downgrade_opset(model)
    assert [opset.version for opset in converted.opset_import] == [17]
    assert [output.item() for output in run_graph(converted, [[1, 2, 3, 4, 5]])] == [2, 9]


def test_an_operator_that_opset_17_lacks_is_rejected():
    with pytest.raises(onnx.checker.ValidationError, match="Mish"):
        downgrade_opset(parse_opset_18("(float[1] x) => (float[1] y) { y = Mish(x) }"))
