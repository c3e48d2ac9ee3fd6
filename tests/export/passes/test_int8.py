import numpy as np
import pytest
from hypothesis import given, settings
from onnx import TensorProto, numpy_helper

from export.passes.int8 import quantize_to_int8
from tests.export.passes.helpers import list_op_types, parse_graph, run_graph
from tests.helpers.images import generators

LINEAR = "(float[N,2] x) => (float[N,1] y) { y = Gemm <transB = 1> (x, w, b) }"


def quantize(model, x):
    return quantize_to_int8(model, [{"x": np.float32(x)}])


def test_representable_values_are_exact_and_others_round_or_saturate():
    quantized = quantize(parse_graph(LINEAR, w=[[63, -21]], b=[5]), [[-55, 200]])  # a scale of 1
    assert list_op_types(quantized) == ["QuantizeLinear", "QGemm"]
    [y] = run_graph(quantized, [[2, -3], [2.4, -3], [1000, 0]])
    assert y.ravel().tolist() == [194, 194, 63 * 200 + 5]


def test_the_bias_compensates_for_the_rounding_of_the_weights():
    # The second weight rounds to 0, and its input has a mean of 100.
    quantized = quantize(parse_graph(LINEAR, w=[[63, 0.4]], b=[0]), [[0, 90], [255, 110]])
    assert run_graph(quantized, [[0, 100]])[0].item() == 40


@settings(max_examples=10)
@given(generators)
def test_activations_stay_in_uint8_between_layers(rng):
    model = parse_graph(
        """(float[N,2,6,6] x) => (float[N,3] y) {
            a = Conv <pads = [1, 1, 1, 1], strides = [2, 2]> (x, w0, b0)  b = Relu(a)  c = Flatten(b)
            d = Gemm <transB = 1> (c, w1)  e = Relu(d)  y = Gemm <transB = 1> (e, w2)
        }""",
        w0=rng.normal(size=(4, 2, 3, 3)),
        b0=rng.normal(size=4),
        w1=rng.normal(size=(16, 36)),
        w2=rng.normal(size=(3, 16)),
    )
    x = rng.normal(size=(50, 2, 6, 6))
    quantized = quantize(model, x)
    assert list_op_types(quantized) == ["QuantizeLinear", "QLinearConv", "Flatten", "QGemm", "QGemm"]
    [actual] = run_graph(quantized, x)
    [expected] = run_graph(model, x)
    assert np.linalg.norm(actual - expected) < 0.05 * np.linalg.norm(expected)
    np.testing.assert_array_equal(run_graph(quantized, x[:1])[0], actual[:1])  # no result depends on its batch

    # Without VNNI, x86 adds two products of uint8 and int8 in a saturating int16.
    weights = [tensor for tensor in quantized.graph.initializer if tensor.data_type == TensorProto.INT8]
    assert 2 * 255 * max(int(np.abs(numpy_helper.to_array(tensor)).max()) for tensor in weights) == 32130


def test_a_relu_is_not_absorbed_if_its_input_has_another_use():
    model = parse_graph(
        "(float[1,1,1,2] x) => (float[1,1,1,2] y) { a = Conv(x, w)  b = Relu(a)  y = Sub(b, a) }", w=[[[[1]]]]
    )
    x = [[[[-55, 200]]]]
    np.testing.assert_allclose(run_graph(quantize(model, x), x)[0], [[[[55, 0]]]], atol=1e-4)


@pytest.mark.parametrize("node", ["Gemm(x, w)", "Gemm <transB = 1, alpha = 2.0> (x, w)", "Gemm <transB = 1> (x, x)"])
def test_other_forms_of_gemm_stay_in_fp32(node):
    model = parse_graph(f"(float[2,2] x) => (float[2,2] y) {{ y = {node} }}", w=[[1, 2], [3, 4]])
    assert list_op_types(quantize(model, np.eye(2))) == ["Gemm"]
