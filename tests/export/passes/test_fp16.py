import numpy as np
import onnx
from onnx import TensorProto

from export.passes.fp16 import convert_to_fp16
from runtime.bundle import Bundle
from tests.export.passes.helpers import list_op_types, parse_graph, run_graph


def list_fp16_op_types(model):
    graph = onnx.shape_inference.infer_shapes(model, check_type=True, strict_mode=True).graph
    fp16_names = {value.name for value in graph.value_info if value.type.tensor_type.elem_type == TensorProto.FLOAT16}
    return [node.op_type for node in graph.node if node.op_type != "Cast" and fp16_names & set(node.output)]


def test_layers_run_in_fp16_and_a_sum_of_squares_does_not_overflow():
    model = parse_graph(
        """(float[1,1] x) => (float[1,1] y)
        { a = Gemm(x, w0)  b = Relu(a)  c = Gemm(b, w1)  d = Mul(c, c)  y = ReduceSum(d) }""",
        w0=[[1 + 2**-12]],  # rounds to 1
        w1=[[300, 400]],
    )
    converted = convert_to_fp16(model)
    assert list_op_types(converted) == ["Cast", "Gemm", "Relu", "Gemm", "Cast", "Mul", "ReduceSum"]
    assert list_fp16_op_types(converted) == ["Gemm", "Relu", "Gemm"]
    assert {tensor.data_type for tensor in converted.graph.initializer} == {TensorProto.FLOAT16}
    [y] = run_graph(converted, [[1]])
    assert y.dtype == np.float32
    assert y.item() == 250_000


def test_concatenation_does_not_round_an_fp32_input():
    model = parse_graph("(float[1,1] x) => (float[1,2] y) { a = Gemm(x, w)  y = Concat <axis = 1> (a, x) }", w=[[0]])
    converted = convert_to_fp16(model)
    assert list_fp16_op_types(converted) == ["Gemm"]
    assert run_graph(converted, [[1000.125]])[0].tolist() == [[0, 1000.125]]


def test_pretrained_graphs_keep_normalizations_in_fp32(model):
    bundle = Bundle.open(model)
    for network_name in filter(bundle.has_graph, ("detector", "descriptor", "verifier")):
        op_types = set(list_fp16_op_types(onnx.load(bundle.get_graph_path(network_name, "fp16"))))
        assert op_types & {"Conv", "Gemm"}
        assert not op_types & {"InstanceNormalization", "ReduceSum", "ReduceL2", "Sqrt", "Mul", "Div"}
