import importlib.util
import subprocess
import sys

import numpy as np
import onnx
import pytest
import torch
from onnx import TensorProto

from export.cli import main
from export.graphs.extractor import MAX_TOP_K, select_top_k
from export.sessions import create_graph_session
from runtime import Features
from runtime.evaluation.parity import compare_features
from tests.export.helpers import IMAGE_SIZE, get_extractor_graphs, get_parity_check, list_failed_stages
from tests.fixtures import FORMAT_1_DIRECTORY
from tests.helpers.images import get_matcher, load_stereo_pair

BUILD_PROGRAM = """
import sys
import tensorrt_rtx as trt
logger = trt.Logger(trt.Logger.WARNING)
builder = trt.Builder(logger)
network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
parser = trt.OnnxParser(network, logger)
assert parser.parse(sys.stdin.buffer.read())
assert builder.build_serialized_network(network, builder.create_builder_config()).nbytes > 0
"""


def run_extractor(graph, gray):
    return create_graph_session(graph).run(None, {"image": np.float32(gray)[None, None]})


def assert_tensorrt_builds(graph):
    """TensorRT keeps the first logger of a process, so another process builds the engine."""
    if importlib.util.find_spec("tensorrt_rtx") is None:
        pytest.skip("needs tensorrt_rtx")
    process = subprocess.run(
        [sys.executable, "-c", BUILD_PROGRAM], input=graph.SerializeToString(), capture_output=True
    )
    assert (process.returncode, process.stdout + process.stderr) == (0, b"")  # not even a warning


def test_the_graph_matches_pytorch(model):
    results = list(get_parity_check(model).check_extractor_graphs(get_extractor_graphs(model)))
    assert {result.stage for result in results} == {"extractor graph fp32", "extractor graph fp16"}
    assert not list_failed_stages(results), results


def test_the_graph_has_fixed_shapes_and_standard_operators(model):
    for precision, graph in get_extractor_graphs(model).items():
        onnx.checker.check_model(graph, full_check=True)
        assert [(opset.domain, opset.version) for opset in graph.opset_import] == [("", 17)]
        assert graph.ir_version == 8
        assert not {node.op_type for node in graph.graph.node} & {"Scan", "Loop", "If", "NonZero", "Shape"}
        inferred = onnx.shape_inference.infer_shapes(graph, strict_mode=True).graph
        for value in (*inferred.input, *inferred.value_info, *inferred.output):
            assert all(axis.dim_value for axis in value.type.tensor_type.shape.dim), value
        has_fp16_weights = any(tensor.data_type == TensorProto.FLOAT16 for tensor in graph.graph.initializer)
        assert has_fp16_weights == (precision == "fp16")
        assert b".py" not in b"".join(node.SerializeToString() for node in graph.graph.node)


def test_tensorrt_builds_an_fp16_engine(model):
    assert_tensorrt_builds(get_extractor_graphs(model)["fp16"])


@pytest.mark.parametrize("scene", ["blank", "noise", "square"])
def test_padding_is_recognizable_and_the_count_equals_the_matchers(model, scene):
    gray = np.full(IMAGE_SIZE[::-1], 20, np.uint8)
    if scene == "noise":
        gray = np.random.default_rng(0).normal(gray, 3).round().astype(np.uint8)
    if scene == "square":
        gray[60:100, 90:140] = load_stereo_pair(IMAGE_SIZE)[0][60:100, 90:140]
    keypoints, *other_outputs, [count] = run_extractor(get_extractor_graphs(model)["fp32"], gray)
    expected_count = len(get_matcher(model, precision="fp32").extract(gray))
    assert count == pytest.approx(expected_count, rel=0.1)
    assert (count > 0) if scene == "square" else (count < 25)
    assert (keypoints[0, :count] >= 0).all()
    assert (other_outputs[0][0, :count] > 0).all()
    assert (keypoints[0, count:] == -1).all()
    assert not any(output[0, count:].any() for output in other_outputs)


def test_top_k_in_rounds_equals_one_top_k():
    scores = torch.randperm(10_000, generator=torch.manual_seed(0)).float()
    count = 2 * MAX_TOP_K + 1
    torch.testing.assert_close(select_top_k(scores, count), tuple(scores.topk(count)))


def test_the_command_exports_a_format_1_bundle_beyond_tensorrts_top_k_limit(tmp_path):
    bundle_path = FORMAT_1_DIRECTORY / "bundle"
    arguments = ["--onnx", tmp_path / "model.onnx", "--size", "700x500", "-k", 4000, "--precision", "fp16"]
    assert main(list(map(str, [bundle_path, *arguments]))) == 0
    assert [path.name for path in tmp_path.iterdir()] == ["model.onnx"]
    graph = onnx.load(tmp_path / "model.onnx")
    assert_tensorrt_builds(graph)

    gray = np.tile(load_stereo_pair((140, 100))[0], (5, 5))
    *outputs, [count] = run_extractor(graph, gray)
    assert count > MAX_TOP_K
    metadata = {entry.key: entry.value for entry in graph.metadata_props}
    actual = Features(*(output[0, :count] for output in outputs), (700, 500), metadata["model"], metadata["weights"])
    expected = get_matcher(bundle_path, 4000, precision="fp32").extract(gray)
    assert (actual.model, actual.weights) == (expected.model, expected.weights)
    assert not list_failed_stages(compare_features("graph", actual, expected, "fp16"))
