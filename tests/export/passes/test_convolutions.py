import numpy as np

from export.passes.convolutions import merge_parallel_convolutions
from tests.export.passes.helpers import list_op_types, parse_graph, run_graph


def test_convolutions_of_one_input_become_one_with_the_same_outputs():
    model = parse_graph(
        """(float[1,2,1,1] x) => (float[1,1,1,1] y, float[1,2,1,1] z)
        { a = Conv(x, w0)  y = Relu(a)  z = Conv(x, w1, b1) }""",
        w0=np.reshape([1, 10], (1, 2, 1, 1)),
        w1=np.reshape([2, 0, 0, -3], (2, 2, 1, 1)),
        b1=[100, 200],
    )
    merged = merge_parallel_convolutions(model)
    assert list_op_types(merged) == ["Conv", "Split", "Relu"]
    y, z = run_graph(merged, np.reshape([1, 2], (1, 2, 1, 1)))
    assert y.ravel().tolist() == [21]
    assert z.ravel().tolist() == [102, 194]


def test_convolutions_that_differ_in_input_stride_kernel_or_groups_are_kept():
    model = parse_graph(
        """(float[1,2,4,4] x) => (float[] a, float[] b, float[] c, float[] d, float[] e, float[] f) {
            a = Conv(x, w)  b = Conv(a, w)  c = Conv <strides = [2, 2]> (x, w)  d = Conv(x, large)
            e = Conv <group = 2> (x, grouped)  f = Conv <group = 2> (x, grouped)
        }""",
        w=np.ones((2, 2, 1, 1)),
        large=np.ones((2, 2, 3, 3)),
        grouped=np.ones((2, 1, 1, 1)),
    )
    assert list_op_types(merge_parallel_convolutions(model)) == ["Conv"] * 6
