// Nearest-neighbor search, one-to-one assignment and the rotation vote.

constexpr int SEARCH_TILE_SIZE = 64;   // queries, and candidates, per tile of the similarity matrix
constexpr int SEARCH_BLOCK_SIDE = 16;  // threads

// How `assign_neighbors` combines a search with the existing hypotheses.
constexpr int ASSIGN_REPLACE = 0;
constexpr int ASSIGN_KEEP_STATIC_INLIERS = 1;  // of the best hypothesis
constexpr int ASSIGN_MERGE = 2;                // as if each pair had the higher of its cosines here and in the trial

// The keys of a query's two most similar candidates; 0 for none. The kernel that reads them resets them.
struct TopTwo {
    uint64 nearest;
    uint64 second_nearest;
};

namespace search {
constexpr int ITEMS_PER_THREAD = SEARCH_TILE_SIZE / SEARCH_BLOCK_SIDE;
constexpr int TILE_DEPTH = 64;

struct alignas(16) Float4 {
    float values[4];
};

struct DescriptorRows {
    const float* descriptors;
    const int* indices;  // null for all rows in order
    int count;
};

// Row j of a thread is threadIdx.y + j x SEARCH_BLOCK_SIDE of its tile, and column i likewise for threadIdx.x.
struct SimilarityTile {
    float values[ITEMS_PER_THREAD][ITEMS_PER_THREAD];
};

__device__ inline float read_descriptor(const DescriptorRows& rows, int row, int element, int descriptor_dim) {
    return row < rows.count ? rows.descriptors[(rows.indices ? rows.indices[row] : row) * descriptor_dim + element] : 0;
}

// The cosines of one tile, with the queries rolled by `shift` elements.
__device__ inline SimilarityTile compute_tile(const DescriptorRows& queries, int first_query,
                                              const DescriptorRows& candidates, int first_candidate, int descriptor_dim,
                                              int shift) {
    __shared__ Float4 query_tile[SEARCH_TILE_SIZE][TILE_DEPTH / 4 + 1];  // padded against bank conflicts
    __shared__ Float4 candidate_tile[SEARCH_TILE_SIZE][TILE_DEPTH / 4 + 1];
    constexpr int ROWS_PER_PASS = SEARCH_BLOCK_SIDE * SEARCH_BLOCK_SIDE / TILE_DEPTH;
    int thread = threadIdx.y * SEARCH_BLOCK_SIDE + threadIdx.x;
    int depth = thread % TILE_DEPTH;
    SimilarityTile tile = {};
    for (int first_element = 0; first_element < descriptor_dim; first_element += TILE_DEPTH) {
        int element = first_element + depth;
        int query_element = (element + descriptor_dim - shift) % descriptor_dim;
#pragma unroll 8
        for (int pass = 0; pass < SEARCH_TILE_SIZE / ROWS_PER_PASS; ++pass) {
            int row = pass * ROWS_PER_PASS + thread / TILE_DEPTH;
            bool is_valid = element < descriptor_dim;
            query_tile[row][depth / 4].values[depth % 4] =
                is_valid ? read_descriptor(queries, first_query + row, query_element, descriptor_dim) : 0;
            candidate_tile[row][depth / 4].values[depth % 4] =
                is_valid ? read_descriptor(candidates, first_candidate + row, element, descriptor_dim) : 0;
        }
        __syncthreads();
#pragma unroll 2
        for (int step = 0; step < TILE_DEPTH / 4; ++step)
#pragma unroll
            for (int j = 0; j < ITEMS_PER_THREAD; ++j) {
                Float4 query = query_tile[threadIdx.y + j * SEARCH_BLOCK_SIDE][step];
#pragma unroll
                for (int i = 0; i < ITEMS_PER_THREAD; ++i) {
                    Float4 candidate = candidate_tile[threadIdx.x + i * SEARCH_BLOCK_SIDE][step];
#pragma unroll
                    for (int k = 0; k < 4; ++k) tile.values[j][i] += query.values[k] * candidate.values[k];
                }
            }
        __syncthreads();
    }
    return tile;
}

__device__ inline TopTwo merge_top_two(TopTwo first, TopTwo second) {
    return {max(first.nearest, second.nearest),
            max(min(first.nearest, second.nearest), max(first.second_nearest, second.second_nearest))};
}

__device__ inline void merge_top_two_atomically(TopTwo& result, TopTwo keys) {
    uint64 displaced_key = min(atomicMax(&result.nearest, keys.nearest), keys.nearest);
    atomicMax(&result.second_nearest, max(displaced_key, keys.second_nearest));
}

// Merges the keys of one row of threads into `results[query]`.
__device__ inline void publish_top_two(TopTwo keys, TopTwo* results, int query) {
#pragma unroll
    for (int distance = SEARCH_BLOCK_SIDE / 2; distance > 0; distance /= 2)
        keys = merge_top_two(keys, {__shfl_xor_sync(FULL_WARP, keys.nearest, distance),
                                    __shfl_xor_sync(FULL_WARP, keys.second_nearest, distance)});
    if (threadIdx.x == 0 && keys.nearest) merge_top_two_atomically(results[query], keys);
}

// Among few candidates a low ratio is weak evidence, so the second similarity has a lower bound.
__device__ inline Correspondence decode_top_two(TopTwo keys, bool has_few_candidates, const MatchingConfig& config) {
    Correspondence match = {};
    match.index = keys.nearest ? get_key_index(keys.nearest) : -1;
    match.similarity = keys.nearest ? get_key_value(keys.nearest) : NO_SIMILARITY;
    match.second_similarity = keys.second_nearest ? get_key_value(keys.second_nearest) : NO_SIMILARITY;
    if (has_few_candidates) match.second_similarity = fmaxf(match.second_similarity, config.min_second_similarity);
    return match;
}

__device__ inline Correspondence merge_neighbors(Correspondence current, Correspondence update) {
    bool is_better = update.similarity > current.similarity;
    Correspondence winner = is_better ? update : current;
    Correspondence loser = is_better ? current : update;
    float other_similarity = loser.index == winner.index ? loser.second_similarity : loser.similarity;
    winner.second_similarity = fmaxf(winner.second_similarity, other_similarity);
    return winner;
}

__device__ inline float compute_ratio(const Correspondence& match) {
    return sqrtf(fmaxf(1 - match.similarity, DISTANCE_EPSILON) / fmaxf(1 - match.second_similarity, DISTANCE_EPSILON));
}

__device__ inline bool is_static_match(const MatchInputs& inputs, const MatchingConfig& config, int row, int index) {
    float radius = config.static_radius_px * inputs.view1.threshold_scale;
    return index >= 0 && is_within_radius(inputs.view1.points[index], inputs.view0.points[row], radius);
}

__device__ inline bool is_in_own_window(const MatchInputs& inputs, int row, int index) {
    return is_in_window(inputs.view1.points[index], inputs.windows[row].center, inputs.windows[row].half_size);
}

// Whether most of the distinctive, moving matches of the probes lie outside their windows.
__device__ inline bool is_motion_beyond_windows(const MatchInputs& inputs, const MatchingConfig& config,
                                                const TopTwo* full_keys) {
    int probe_count = min(config.window_probe_count, inputs.view0.count);
    int balance = 0;
    for (int probe = threadIdx.x; probe < probe_count; probe += SINGLE_BLOCK_SIZE) {
        int row = probe * inputs.view0.count / probe_count;
        Correspondence match = decode_top_two(full_keys[row], inputs.view1.count == 1, config);
        if (compute_ratio(match) < config.distinctive_ratio && !is_static_match(inputs, config, row, match.index))
            balance += is_in_own_window(inputs, row, match.index) ? -1 : 1;
    }
    return sum_over_block(balance) > 0;
}
}  // namespace search

// One warp per row. A row with a vanishing, huge or NaN norm becomes zero.
KERNEL normalize_descriptors(float* descriptors, int row_count, int descriptor_dim) {
    if (get_warp_index() >= row_count) return;
    float* descriptor = descriptors + int64(get_warp_index()) * descriptor_dim;
    float square_sum = 0;
    for (int index = threadIdx.x; index < descriptor_dim; index += WARP_SIZE) square_sum += square(descriptor[index]);
    float norm = sqrtf(sum_over_warp(square_sum));
    bool is_valid = norm > MIN_DESCRIPTOR_NORM && norm < 1 / MIN_DESCRIPTOR_NORM;
    for (int index = threadIdx.x; index < descriptor_dim; index += WARP_SIZE)
        descriptor[index] = is_valid ? descriptor[index] / norm : 0;
}

// Each query's two nearest candidates: among all, and among those in its window. The similarity matrix exists only a
// tile at a time. The queries are `query_override` unless it is null, at the trial's sector plus `sector_offset`.
// Any number of square blocks share the tiles.
KERNEL find_top2_neighbors(const MatchInputs* inputs, const MatchState* state, const float* query_override,
                           int descriptor_dim, int sector_count, int sector_offset, TopTwo* full_keys,
                           TopTwo* window_keys) {
    using namespace search;
    if (state->skips_trial) return;
    const float* query_descriptors = query_override ? query_override : inputs->view0.descriptors;
    DescriptorRows queries = {query_descriptors, nullptr, inputs->view0.count};
    DescriptorRows candidates = {inputs->view1.descriptors, nullptr, inputs->view1.count};
    int shift = (state->trial_sector + sector_offset) * descriptor_dim / sector_count;
    int tile_column_count = (candidates.count + SEARCH_TILE_SIZE - 1) / SEARCH_TILE_SIZE;
    int tile_count = tile_column_count * ((queries.count + SEARCH_TILE_SIZE - 1) / SEARCH_TILE_SIZE);
    for (int tile_index = blockIdx.x; tile_index < tile_count; tile_index += gridDim.x) {
        int first_query = tile_index / tile_column_count * SEARCH_TILE_SIZE;
        int first_candidate = tile_index % tile_column_count * SEARCH_TILE_SIZE;
        SimilarityTile tile = compute_tile(queries, first_query, candidates, first_candidate, descriptor_dim, shift);
        bool has_windows = inputs->windows != nullptr;
#pragma unroll
        for (int j = 0; j < ITEMS_PER_THREAD; ++j) {
            int query = first_query + threadIdx.y + j * SEARCH_BLOCK_SIDE;
            TopTwo among_all = {};
            TopTwo in_window = {};
#pragma unroll
            for (int i = 0; i < ITEMS_PER_THREAD; ++i) {
                int candidate = first_candidate + threadIdx.x + i * SEARCH_BLOCK_SIDE;
                if (query >= queries.count || candidate >= candidates.count) continue;
                TopTwo keys = {make_key(tile.values[j][i], candidate), 0};
                among_all = merge_top_two(among_all, keys);
                if (has_windows && is_in_own_window(*inputs, query, candidate))
                    in_window = merge_top_two(in_window, keys);
            }
            publish_top_two(among_all, full_keys, query);
            if (has_windows) publish_top_two(in_window, window_keys, query);
        }
    }
}

// One block. Turns the keys of a search into the trial hypothesis, with its ratios and its one-to-one assignment.
// With `checks_windows`, a motion beyond the windows keeps only the nearest neighbors that lie inside them.
// With `includes_competitors`, the best query that lost the same candidate counts as a second-nearest neighbor.
SINGLE_BLOCK_KERNEL assign_neighbors(const MatchInputs* inputs, MatchingConfig config, MatchState* state, int mode,
                                     bool checks_windows, bool includes_competitors, TopTwo* full_keys,
                                     TopTwo* window_keys, const Correspondence* best, TopTwo* claims,
                                     Correspondence* trial) {
    using namespace search;
    if (state->skips_trial) return;
    int count = inputs->view0.count;
    bool has_windows = inputs->windows != nullptr;
    bool is_beyond_windows = has_windows && checks_windows && is_motion_beyond_windows(*inputs, config, full_keys);
    for (int index = threadIdx.x; index < inputs->view1.count; index += SINGLE_BLOCK_SIZE) claims[index] = {};
    __syncthreads();
    for (int row = threadIdx.x; row < count; row += SINGLE_BLOCK_SIZE) {
        bool is_windowed = has_windows && !is_beyond_windows;
        TopTwo keys = is_windowed ? window_keys[row] : full_keys[row];
        full_keys[row] = {};
        window_keys[row] = {};
        Correspondence match = decode_top_two(keys, is_windowed || inputs->view1.count == 1, config);
        if (is_beyond_windows && !is_in_own_window(*inputs, row, match.index)) {
            match.index = -1;
            match.similarity = NO_SIMILARITY;
        }
        if (mode == ASSIGN_KEEP_STATIC_INLIERS && best[row].is_static && best[row].is_inlier) match = best[row];
        if (mode == ASSIGN_MERGE) match = merge_neighbors(trial[row], match);
        match.is_static = is_static_match(*inputs, config, row, match.index);
        trial[row] = match;
        if (match.index >= 0) merge_top_two_atomically(claims[match.index], {make_key(match.similarity, row), 0});
    }
    __syncthreads();
    int putative_count = 0;
    for (int first_row = 0; first_row < count; first_row += SINGLE_BLOCK_SIZE) {
        int row = first_row + threadIdx.x;
        bool is_putative = false;
        if (row < count) {
            Correspondence match = trial[row];
            TopTwo claim = match.index >= 0 ? claims[match.index] : TopTwo{};
            is_putative = claim.nearest && get_key_index(claim.nearest) == row;
            if (includes_competitors && claim.second_nearest)
                match.second_similarity = fmaxf(match.second_similarity, get_key_value(claim.second_nearest));
            trial[row].ratio = compute_ratio(match);
            trial[row].is_putative = is_putative;
        }
        putative_count += __syncthreads_count(is_putative);
    }
    if (threadIdx.x == 0) state->seed_count = min(putative_count, config.max_seed_count);
}

// One block. Unless the upright hypothesis is conclusive, selects the voters: the leading keypoints of each image that
// are in no static inlier.
SINGLE_BLOCK_KERNEL select_rotation_voters(const MatchInputs* inputs, MatchingConfig config, MatchState* state,
                                           const Correspondence* best, bool* is_matched, int* query_indices,
                                           int* candidate_indices) {
    int count0 = inputs->view0.count;
    int count1 = inputs->view1.count;
    float required_count = config.skip_rotation_min_fraction * max(min(count0, count1), config.rotation_query_count);
    if (state->best.weighted_distinctive_count >= required_count) return;
    for (int index = threadIdx.x; index < count1; index += SINGLE_BLOCK_SIZE) is_matched[index] = false;
    __syncthreads();
    int query_count = 0;
    for (int first_row = 0; first_row < count0; first_row += SINGLE_BLOCK_SIZE) {
        int row = first_row + threadIdx.x;
        bool is_static_inlier = row < count0 && best[row].is_static && best[row].is_inlier;
        if (is_static_inlier) is_matched[best[row].index] = true;
        bool is_voter = row < count0 && !is_static_inlier;
        int output_index = compact_over_block(is_voter, query_count);
        if (is_voter && output_index < config.rotation_query_count) query_indices[output_index] = row;
    }
    int candidate_count = 0;
    for (int first_index = 0; first_index < count1; first_index += SINGLE_BLOCK_SIZE) {
        int index = first_index + threadIdx.x;
        bool is_voter = index < count1 && !is_matched[index];
        int output_index = compact_over_block(is_voter, candidate_count);
        if (is_voter && output_index < config.rotation_candidate_count) candidate_indices[output_index] = index;
    }
    if (threadIdx.x != 0 || !candidate_count) return;
    state->vote_query_count = min(query_count, config.rotation_query_count);
    state->vote_candidate_count = min(candidate_count, config.rotation_candidate_count);
    state->trial_margin = min(count0 - query_count, config.max_rotation_margin);
}

// One square block per tile of candidates (x), tile of queries (y) and sector (z). `keys` has one row per sector.
KERNEL score_rotations(const MatchInputs* inputs, const MatchState* state, const int* query_indices,
                       const int* candidate_indices, int descriptor_dim, TopTwo* keys) {
    using namespace search;
    DescriptorRows queries = {inputs->view0.descriptors, query_indices, state->vote_query_count};
    DescriptorRows candidates = {inputs->view1.descriptors, candidate_indices, state->vote_candidate_count};
    int first_query = blockIdx.y * SEARCH_TILE_SIZE;
    int first_candidate = blockIdx.x * SEARCH_TILE_SIZE;
    if (first_query >= queries.count || first_candidate >= candidates.count) return;
    int shift = blockIdx.z * descriptor_dim / gridDim.z;
    SimilarityTile tile = compute_tile(queries, first_query, candidates, first_candidate, descriptor_dim, shift);
#pragma unroll
    for (int j = 0; j < ITEMS_PER_THREAD; ++j) {
        int query = first_query + threadIdx.y + j * SEARCH_BLOCK_SIDE;
        uint64 nearest = 0;
#pragma unroll
        for (int i = 0; i < ITEMS_PER_THREAD; ++i)
            if (query < queries.count && first_candidate + threadIdx.x + i * SEARCH_BLOCK_SIDE < candidates.count)
                nearest = max(nearest, make_key(tile.values[j][i], 0));
        publish_top_two({nearest, 0}, keys + blockIdx.z * queries.count, query);
    }
}

// One block. Each query divides one vote among the sectors by a softmax. Starts a trial at the sector with the most
// votes, unless that is the upright one.
SINGLE_BLOCK_KERNEL estimate_rotation(MatchingConfig config, MatchState* state, int sector_count, TopTwo* keys) {
    constexpr int WARP_COUNT = SINGLE_BLOCK_SIZE / WARP_SIZE;
    __shared__ uint64 best_key;
    int query_count = state->vote_query_count;
    if (threadIdx.x == 0) best_key = 0;
    __syncthreads();
    int lane = threadIdx.x % WARP_SIZE;
    // The edges of a large overlay vote for sector 0 whatever the scene does, so the best other sector is tried.
    int first_sector = query_count && state->trial_margin == config.max_rotation_margin;
    for (int sector = first_sector + threadIdx.x / WARP_SIZE; sector < sector_count; sector += WARP_COUNT) {
        float votes = 0;
        for (int query = lane; query < query_count; query += WARP_SIZE) {
            float similarity = get_key_value(keys[sector * query_count + query].nearest);
            float inverse_vote = 0;
#pragma unroll 8
            for (int other = 0; other < sector_count; ++other) {
                float other_similarity = get_key_value(keys[other * query_count + query].nearest);
                inverse_vote += expf(config.rotation_inverse_temperature * (other_similarity - similarity));
            }
            votes += 1 / inverse_vote;
        }
        votes = sum_over_warp(votes);
        if (lane == 0) atomicMax(&best_key, make_key(votes, sector));
    }
    __syncthreads();
    for (int index = threadIdx.x; index < sector_count * query_count; index += SINGLE_BLOCK_SIZE) keys[index] = {};
    if (threadIdx.x != 0) return;
    state->trial_sector = get_key_index(best_key);
    state->skips_trial = get_key_index(best_key) == 0;
}

// One warp per keypoint of image 0. Finds the nearest unmatched candidate within `radius_px` of its predicted position,
// and claims it. `claims` must be zero.
KERNEL find_guided_neighbors(const MatchInputs* inputs, const MatchState* state, const Correspondence* best,
                             const bool* is_matched, int descriptor_dim, int sector_count, float radius_px,
                             uint64* claims, Guide* guides) {
    int row = get_warp_index();
    int lane = threadIdx.x;
    if (row >= inputs->view0.count || !guides[row].is_supported || best[row].is_inlier) return;
    View view1 = inputs->view1;
    const float* query = inputs->view0.descriptors + row * descriptor_dim;
    int shift = state->best.sector * descriptor_dim / sector_count;
    Point center = guides[row].position;
    float radius = radius_px * view1.threshold_scale;
    uint64 nearest = 0;
    // Each lane tests WARP_SIZE candidates at a time. The warp then computes the cosine of each hit together.
    for (int first_index = 0; first_index < view1.count; first_index += WARP_SIZE * WARP_SIZE) {
        unsigned hits = 0;
#pragma unroll 16
        for (int bit = 0; bit < WARP_SIZE; ++bit) {
            int index = first_index + bit * WARP_SIZE + lane;
            Point point = view1.points[min(index, view1.count - 1)];
            hits |= unsigned(index < view1.count && is_within_radius(point, center, radius)) << bit;
        }
        while (unsigned lanes = __ballot_sync(FULL_WARP, hits != 0)) {
            int source_lane = __ffs(lanes) - 1;
            int index = first_index + (__ffs(__shfl_sync(FULL_WARP, hits, source_lane)) - 1) * WARP_SIZE + source_lane;
            if (lane == source_lane) hits &= hits - 1;
            if (is_matched[index]) continue;
            const float* candidate = view1.descriptors + index * descriptor_dim;
            float similarity = 0;
            for (int element = lane; element < descriptor_dim; element += WARP_SIZE)
                similarity += query[element < shift ? element + descriptor_dim - shift : element - shift] *
                              candidate[element];
            nearest = max(nearest, make_key(sum_over_warp(similarity), index));
        }
    }
    if (lane != 0 || !nearest) return;
    guides[row].index = get_key_index(nearest);
    guides[row].similarity = get_key_value(nearest);
    atomicMax(&claims[get_key_index(nearest)], make_key(get_key_value(nearest), row));
}
