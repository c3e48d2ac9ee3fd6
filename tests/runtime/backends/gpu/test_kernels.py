"""The extraction kernels and their launches, against the PyTorch reference."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from runtime.backends.gpu.cuda.launch import LaunchConfig, get_dtype
from runtime.backends.gpu.cuda.memory import allocate_tensor
from runtime.backends.gpu.pyramid import Pyramid, compute_level_shapes
from runtime.backends.gpu.runners.polar import PolarRunner
from runtime.backends.gpu.sampling import PatchSampler, pack_keypoints
from runtime.backends.gpu.scoring import CornerStage, SoftmaxNmsStage, VotingStage
from runtime.backends.gpu.selection import DeviceKeypoints, KeypointSelector
from runtime.backends.polar_weights import PolarLayer, PolarWeights
from runtime.core.config import SelectionConfig, SoftmaxNmsHead, VotingHead
from runtime.core.keypoints import KeypointLimits
from train.networks.polar import LARGE, MEDIUM, SMALL
from train.ops import heads, patches
from train.ops.noise import compute_signal_mask
from train.ops.selection import select_keypoints

PATTERNS = [
    SMALL.create_pattern(),
    LARGE.create_pattern(max_scale=4),
    patches.create_grid_pattern(8, 0.6, max_scale=7, log_offset=None),
    patches.create_grid_pattern(6, 1, log_offset=None, variance_epsilon=None),
]
generators = st.integers(0, 2**32 - 1).map(np.random.default_rng)
shapes = st.tuples(st.integers(1, 70), st.integers(1, 90))


def build_pyramids(stream, gray, pattern):
    """Return the pyramid of `gray` on the device, and the reference's levels."""
    pyramid = Pyramid(stream, pattern, gray.shape)
    frame = stream.create_tensor(gray)
    pyramid.build(frame)
    stream.synchronize()
    return pyramid, patches.build_pyramid(torch.from_numpy(gray), pattern)


def flatten_levels(levels):
    return np.concatenate([np.ravel(level) for level in levels])


def assert_selection_equals_reference(stream, gray, scores, config, limits, mask):
    pyramid, levels = build_pyramids(stream, gray, PATTERNS[0])
    stage = CornerStage(stream, gray.shape, len(scores))
    stream.upload(stage.scores, flatten_levels(scores))
    keypoints = DeviceKeypoints(
        allocate_tensor(limits.max_keypoints, get_dtype("Keypoint")), allocate_tensor(1, np.int32)
    )
    selector = KeypointSelector(stream, config, limits, stage, keypoints)
    device_mask = stream.create_tensor(mask)
    selector.select_keypoints(pyramid.levels, device_mask)
    rows = stream.read_tensor(keypoints.rows)[: stream.read_tensor(keypoints.row_count)[0]]

    maps = [heads.ScoreMaps(torch.from_numpy(score)) for score in scores]
    is_allowed = compute_signal_mask(levels) & torch.from_numpy(mask)
    expected = select_keypoints(maps, config, limits.max_keypoints, is_allowed, limits.cell_size)
    np.testing.assert_allclose(np.c_[rows["x"], rows["y"]], expected.points, rtol=1e-5, atol=1e-4)
    np.testing.assert_allclose(rows["score"], expected.scores, rtol=1e-5)
    np.testing.assert_array_equal(rows["scale"], expected.scales)
    return len(rows)


@given(generators, shapes)
def test_pyramid_and_corner_response_equal_reference(stream, rng, shape):
    pyramid, levels = build_pyramids(stream, rng.integers(0, 256, shape, np.uint8), PATTERNS[0])
    stage = CornerStage(stream, shape, level_count=3)
    stage.compute_scores(pyramid.levels)
    np.testing.assert_allclose(stream.read_tensor(pyramid.levels), flatten_levels(levels), atol=0.01)
    expected_scores = flatten_levels(map(heads.compute_corner_response, levels[:3]))
    np.testing.assert_allclose(stream.read_tensor(stage.scores), expected_scores, atol=0.01)


@given(generators, shapes, st.sampled_from([1, 3, 10]), st.sampled_from([0.0, 1.0, 1e4]))
def test_softmax_nms_equals_reference(stream, rng, shape, layer_count, response_gain):
    head = SoftmaxNmsHead(tuple(1.0 + layer for layer in range(layer_count)))
    stage = SoftmaxNmsStage(stream, head, shape)
    maps = rng.normal(size=stage.maps.shape[1:]).astype(np.float32)
    maps[:layer_count] *= response_gain  # 0 gives ties, and 1e4 would overflow an unclamped exponential
    stream.upload(stage.maps, maps)
    stage.compute_scores(None)
    expected = heads.softmax_nms(torch.from_numpy(maps), head)
    np.testing.assert_allclose(stream.read_tensor(stage.scores).reshape(shape), expected.score, atol=1e-4)
    np.testing.assert_allclose(stream.read_tensor(stage.scales), expected.scale, atol=1e-3)
    directions = np.exp(1j * stream.read_tensor(stage.angles))
    np.testing.assert_allclose(directions, np.exp(1j * expected.angle.numpy()), atol=0.01)


@given(generators, shapes)
def test_voting_equals_reference(stream, rng, shape):
    stage = VotingStage(stream, VotingHead(), shape)
    maps = rng.normal(0, 6, stage.maps.shape).astype(np.float32)
    maps[0, 2] = rng.random(maps.shape[2:])
    stream.upload(stage.maps, maps)
    stage.compute_scores(None)
    expected = heads.apply_head(VotingHead(), torch.from_numpy(maps), shape).score
    np.testing.assert_allclose(stream.read_tensor(stage.scores).reshape(shape), expected, atol=1e-5)


@given(
    generators,
    shapes,
    st.sampled_from([0.1, 0.8, 2.0]),
    st.sampled_from([(1.0,), (1.0, 0.5, 2.0)]),
    st.sampled_from([(2, 0), (30, 0), (2**20, 0), (2**20, 16)]),
    st.sampled_from([1, 7, 40, 1000]),
    st.sampled_from([0.6, 1.0]),
)
def test_selection_equals_reference(stream, rng, shape, threshold, level_weights, variant, max_keypoints, mask_density):
    value_count, cell_size = variant  # few values give many ties
    scores = [
        (rng.integers(1, value_count + 1, level_shape) / value_count).astype(np.float32)
        for level_shape in compute_level_shapes(shape, len(level_weights))
    ]
    config = SelectionConfig(threshold, level_weights=level_weights)
    limits = KeypointLimits(max_keypoints, cell_size)
    gray = np.zeros(shape, np.uint8)
    assert_selection_equals_reference(stream, gray, scores, config, limits, rng.random(shape) < mask_density)


@pytest.mark.parametrize("value_count", [1, 2**20])
def test_radix_selection_resolves_many_similar_peaks(stream, value_count):
    score = np.zeros((200, 240), np.float32)
    score[::3, ::3] = 1 + np.random.default_rng(0).integers(0, value_count, (67, 80)) / 2**23
    gray = np.zeros(score.shape, np.uint8)
    limits = KeypointLimits(1500)
    assert assert_selection_equals_reference(stream, gray, [score], SelectionConfig(0.5), limits, gray == 0) == 1500


def test_selection_keeps_only_real_contrast_in_sensor_noise(stream):
    rng = np.random.default_rng(0)
    gray = rng.normal(40, 2, (120, 160)).astype(np.uint8)
    gray[50:70, 60:90] += 60
    score = rng.random(gray.shape, np.float32)
    limits = KeypointLimits(1000)
    assert 10 < assert_selection_equals_reference(stream, gray, [score], SelectionConfig(0), limits, gray >= 0) < 150


@given(generators, shapes, st.sampled_from(PATTERNS), st.integers(0, 9))
def test_patch_sampling_equals_reference(stream, rng, shape, pattern, inner_point_count):
    pyramid, levels = build_pyramids(stream, rng.integers(0, 256, shape, np.uint8), pattern)
    corner = np.array(shape[::-1]) - 1
    points = np.r_[rng.random((inner_point_count, 2)) * corner, [[-0.5, -0.5], corner + 0.5]].astype(np.float32)
    scales = rng.uniform(1, pattern.max_scale, len(points)).astype(np.float32)
    scales[-1] = pattern.max_scale
    angles = rng.uniform(-np.pi, np.pi, len(points)).astype(np.float32)
    rows = stream.create_tensor(pack_keypoints(points, scales, angles))
    keypoints = DeviceKeypoints(rows, stream.create_tensor(np.int32([len(points)])))
    output = allocate_tensor((len(points) + 2, len(pattern)))
    sampler = PatchSampler(stream, pattern)
    sampler.sample_patches(pyramid, keypoints, 1, output)
    expected = patches.sample_patches(levels, pattern, *map(torch.from_numpy, (points, scales, angles))).numpy()
    np.testing.assert_allclose(stream.read_tensor(output), np.pad(expected[1:], ((0, 3), (0, 0))), atol=0.02)


@pytest.mark.parametrize(("config", "has_offsets"), [(SMALL, True), (MEDIUM, False), (LARGE, True)])
def test_polar_network_equals_pytorch(stream, config, has_offsets):
    torch.manual_seed(0)
    network = config.create_network(has_offsets).eval().requires_grad_(False)
    layers = []
    for layer in network.layers:
        statistics = [layer.norm.weight, layer.norm.bias, layer.norm.running_mean, layer.norm.running_var]
        batch_norm = torch.stack([values.uniform_(0.2, 1.5) for values in statistics])
        layers.append(PolarLayer(layer.dense.weight.numpy(), batch_norm.numpy()))
    offset_weight = network.offset.weight.normal_().numpy() if has_offsets else None
    weights = PolarWeights(
        tuple(layers), network.head.weight.numpy(), network.head.bias.normal_().numpy(), offset_weight
    )
    inputs = torch.randn(7, len(config.create_pattern()))
    runner = PolarRunner(stream, weights)
    expected = dict(zip(runner.output_names, network(inputs), strict=True))
    tensors = {name: allocate_tensor(tuple(values.shape)) for name, values in expected.items()}
    tensors["patches"] = stream.create_tensor(inputs.numpy())
    runner.bind(tensors)()
    for name, values in expected.items():
        np.testing.assert_allclose(stream.read_tensor(tensors[name]), values, atol=2e-5)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"width": 1.5}, "width must be a c_int"),
        ({"width": 1 << 31}, "width must be a c_int"),
        ({"pyramid": 4096}, "pyramid must be a DeviceTensor of float32, got int"),
        ({"level": 1}, r"takes \(pyramid, level_index, width, height\)"),
    ],
)
def test_launch_rejects_arguments_that_differ_from_the_signature(stream, changes, message):
    arguments = {"pyramid": allocate_tensor(5), "level_index": 1, "width": 2, "height": 2}
    with pytest.raises(TypeError, match=message):
        stream.launch("downsample_level", LaunchConfig.thread_per_pixel((1, 1)), **arguments | changes)
    arguments["pyramid"] = allocate_tensor(5, np.uint8)
    with pytest.raises(TypeError, match="of float32, got uint8"):
        stream.launch("downsample_level", LaunchConfig.thread_per_pixel((1, 1)), **arguments)
