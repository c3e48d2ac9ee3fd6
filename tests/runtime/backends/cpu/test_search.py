"""The search kernels against the PyTorch reference, with bounds checking on."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from runtime.backends.cpu.loader import allocate_aligned, load_core
from runtime.backends.cpu.thread_pool import ThreadPool
from runtime.core.constants import NO_SIMILARITY
from tests.helpers.images import generators
from train.ops import search

NO_POINTS = np.empty((0, 2), np.float32)
counts = st.integers(1, 40) | st.integers(100, 600)
dimensions = st.sampled_from([1, 3, 16, 61, 128, 256, 1030])


def find_neighbors(queries, candidates, shift=0, window=(NO_POINTS,) * 3, thread_count=1):
    """Return the indices, cosines and second cosines of the compiled search."""
    core = load_core(check_bounds=True)
    pool = ThreadPool(core, thread_count)
    arguments = []
    for values in (queries, candidates):
        descriptor_set = core.search.DescriptorSet(
            values, np.empty(len(values), np.float32), np.empty(values.shape, np.uint8), np.empty(1, np.float32)
        )
        core.search.quantize_descriptors(descriptor_set)
        arguments += [descriptor_set, np.arange(len(values), dtype=np.int32)]
    results = [np.empty(len(queries), dtype) for dtype in (np.int32, np.float32, np.float32)]
    workspace = allocate_aligned(core.search.get_search_workspace_size(len(queries), *candidates.shape))
    workspace.fill(255)
    core.search.find_nearest_neighbors(
        pool.handle, *arguments, shift, core.search.SearchWindow(*window), core.search.Neighbors(*results), workspace
    )
    return results


def assert_equals_reference(queries, candidates, shift=0, window=None, thread_count=1):
    """Quantization may exchange candidates whose cosines are within its error, so cosines are compared, not indices."""
    indices, similarity, second_similarity = find_neighbors(
        queries, candidates, shift, window or (NO_POINTS,) * 3, thread_count
    )
    unit_queries = search.normalize_descriptors(torch.tensor(queries)).roll(shift, 1)
    unit_candidates = search.normalize_descriptors(torch.tensor(candidates))
    reference_window = window and search.Window(*map(torch.tensor, window))
    expected = search.find_nearest_neighbors(unit_queries, unit_candidates, reference_window)
    np.testing.assert_allclose(similarity, expected.similarity, atol=0.03)
    np.testing.assert_allclose(second_similarity, expected.second_similarity, atol=0.05)
    is_matched = indices >= 0
    np.testing.assert_array_equal(is_matched, expected.indices >= 0)
    cosines = (unit_queries * unit_candidates[indices]).sum(1)
    np.testing.assert_allclose(similarity[is_matched], cosines[is_matched], atol=1e-5)
    if window:
        centers, half_sizes, points = window
        assert (np.abs(points[indices[is_matched]] - centers[is_matched]) <= half_sizes[is_matched]).all()


@given(generators, counts, counts, dimensions, st.integers(1, 2))
def test_full_search_equals_reference(rng, query_count, candidate_count, dimension, thread_count):
    queries = rng.standard_normal((query_count, dimension), np.float32)
    candidates = rng.standard_normal((candidate_count, dimension), np.float32)
    assert_equals_reference(queries, candidates, rng.integers(dimension), thread_count=thread_count)


@given(generators, counts, counts, st.sampled_from([(0.5, 0.5), (40, 40), (600, 3), (np.inf, np.inf)]), st.booleans())
def test_windowed_search_equals_reference(rng, query_count, candidate_count, max_half_size, has_invalid_points):
    queries = rng.standard_normal((query_count, 32), np.float32)
    candidates = rng.standard_normal((candidate_count, 32), np.float32)
    points = rng.uniform(0, 500, (candidate_count, 2)).astype(np.float32)
    half_sizes = (rng.uniform(0.1, 1, (query_count, 2)) * max_half_size).astype(np.float32)
    # Many centers have a candidate on the edge of their window, to within rounding.
    offsets = np.minimum(half_sizes, 900) * rng.choice([-1, 0, 1, 1.5], (query_count, 2))
    centers = (rng.choice(points, query_count) + offsets).astype(np.float32)
    if has_invalid_points:
        points[::7, 0] = rng.choice([np.nan, np.inf, -1e30], len(points[::7]))
        centers[::5, 1] = rng.choice([np.nan, 1e30], len(centers[::5]))
    assert_equals_reference(queries, candidates, window=(centers, half_sizes, points))


@given(generators, dimensions)
def test_descriptors_of_any_magnitude_equal_reference(rng, dimension):
    factors = [0, 1e-40, 1e-22, 1e-10, 1, 1e10, 1e30, np.inf, np.nan]
    values = rng.standard_normal((2, 30, dimension)) * rng.choice(factors, (2, 30, 1))
    assert_equals_reference(*values.astype(np.float32))


@pytest.mark.parametrize("dimension", [4, 128, 127, 4096, 14400])
def test_parallel_descriptors_do_not_overflow(dimension):
    """Equal elements round in the same direction, which gives the largest quantized products."""
    descriptors = np.float32([[-1], [1]]).repeat(dimension, 1)
    indices, similarity, _ = find_neighbors(descriptors, descriptors)
    np.testing.assert_array_equal(indices, [0, 1])
    np.testing.assert_allclose(similarity, 1, atol=1e-3)


def test_indices_exceed_int16():
    candidates = np.random.default_rng(0).standard_normal((70_000, 32), np.float32)
    expected = [0, 16_383, 16_384, 32_768, 65_536, 69_999]
    np.testing.assert_array_equal(find_neighbors(candidates[expected], candidates)[0], expected)


def test_single_candidate_has_no_second_neighbor():
    indices, similarity, second_similarity = find_neighbors(np.float32([[3, 4]]), np.float32([[0, 2]]))
    assert (indices[0], similarity[0], second_similarity[0]) == (0, pytest.approx(0.8), NO_SIMILARITY)


def test_workspace_grows_linearly():
    get_size = load_core(check_bounds=True).search.get_search_workspace_size
    assert get_size(32_000, 32_000, 128) < 32 * get_size(1000, 1000, 128)
